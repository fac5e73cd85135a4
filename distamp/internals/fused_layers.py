"""Runs two stock Keras layers on kernels of their own while a step is traced. The model is left as it was."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import layers
from tensorflow.python.eager import forwardprop_util

from distamp.internals.attention import multi_head_attention

_SMALLEST_EPSILON = 1.001e-5  # cuDNN refuses less
_VECTOR = 16  # with channels that are no multiple of this, oneDNN's batch norm takes several times as long as XLA's


@contextlib.contextmanager
def fused_layers(stock: Iterable[keras.Layer], *, on_gpu: bool = False, xla: bool = False) -> Iterator[None]:
    """Subclasses keep their own code. XLA fuses all but attention by itself."""
    call: Callable[..., Any]
    if xla:
        method, call = "_compute_attention", multi_head_attention
        fusable = [layer for layer in stock if type(layer) is layers.MultiHeadAttention]
    else:
        method, call = "call", functools.partial(_batch_norm, multiple=1 if on_gpu else _VECTOR)
        fusable = [layer for layer in stock if type(layer) is layers.BatchNormalization]
    fusable = [layer for layer in fusable if method not in vars(layer)]
    for layer in fusable:
        vars(layer)[method] = types.MethodType(call, layer)
    try:
        yield
    finally:
        for layer in fusable:
            del vars(layer)[method]


def _batch_norm(
    layer: layers.BatchNormalization,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
    *,
    multiple: int,
) -> tf.Tensor:
    """One kernel in the compute type, where Keras casts to fp32 and takes a dozen passes."""
    is_nhwc = inputs.shape.rank == 4 and layer.axis in (-1, 3) and layer.variable_dtype == "float32"
    is_plain = mask is None and not (layer.renorm or layer.synchronized) and layer.epsilon >= _SMALLEST_EPSILON
    is_supported = inputs.dtype in (tf.float16, tf.bfloat16, tf.float32) and not _in_forward_mode(inputs)
    if not (training and layer.trainable and is_nhwc and is_plain and is_supported) or inputs.shape[-1] % multiple:
        return type(layer).call(layer, inputs, training, mask)
    channels, nothing = inputs.shape[-1], tf.constant([], tf.float32)
    outputs, mean, unbiased_variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma.value if layer.scale else tf.ones([channels]),
        offset=layer.beta.value if layer.center else tf.zeros([channels]),
        mean=nothing,
        variance=nothing,
        epsilon=layer.epsilon,
    )
    # Keras keeps the biased variance.
    count = inputs.shape[:-1].num_elements() or tf.cast(tf.size(inputs, tf.int64) // channels, tf.float32)
    variance, pace = unbiased_variance * ((count - 1) / count), tf.constant(1 - layer.momentum, tf.float32)
    for moving, value in ((layer.moving_mean.value, mean), (layer.moving_variance.value, variance)):
        tf.raw_ops.ResourceApplyGradientDescent(var=moving.handle, alpha=pace, delta=tf.subtract(moving, value))
    return tf.cast(outputs, layer.compute_dtype)


def _in_forward_mode(inputs: tf.Tensor) -> bool:
    """Whether any forward-mode derivative is being taken, which the fused kernel cannot give."""
    return bool(forwardprop_util.pack_tangents([inputs]).indices)  # one entry for each active accumulator
