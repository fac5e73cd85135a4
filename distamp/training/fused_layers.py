"""Runs stock Keras layers on faster kernels while a step is traced without XLA. The model is left as it was."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import activations, layers
from tensorflow.python.eager import record

from distamp.models.gpt import tanh_gelu

_SMALLEST_EPSILON = 1.001e-5  # cuDNN refuses less


@contextlib.contextmanager
def fused_layers(stock: Iterable[keras.Layer], *, on_gpu: bool = False) -> Iterator[None]:
    """Subclasses keep their own code."""
    calls: dict[type, Callable[..., tf.Tensor]] = {layers.BatchNormalization: _batch_norm}
    if not on_gpu:
        calls |= {layers.Dense: _dense, layers.Activation: _activation, layers.LayerNormalization: _layer_norm}
    fusable = [layer for layer in stock if type(layer) in calls and "call" not in vars(layer)]
    for layer in fusable:
        vars(layer)["call"] = types.MethodType(calls[type(layer)], layer)
    try:
        yield
    finally:
        for layer in fusable:
            del vars(layer)["call"]


def _batch_norm(
    layer: layers.BatchNormalization, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
) -> tf.Tensor:
    """One kernel in the compute type, where Keras casts to fp32 and takes a dozen passes."""
    is_nhwc = inputs.shape.rank == 4 and layer.axis in (-1, 3) and layer.variable_dtype == "float32"
    is_plain = mask is None and not (layer.renorm or layer.synchronized) and layer.epsilon >= _SMALLEST_EPSILON
    if not (training and layer.trainable and is_nhwc and is_plain):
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


def _dense(layer: layers.Dense, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
    """Over a sequence, as a batch of one product: oneDNN's plain one is slow on many rows of 2**n columns."""
    is_fp32 = inputs.dtype == layer.compute_dtype == "float32" and not layer.quantization_mode
    if not (_is_fixed(inputs) and inputs.shape.rank > 2 and is_fp32):
        return type(layer).call(layer, inputs, training)
    rows = tf.matmul(tf.reshape(inputs, [1, -1, inputs.shape[-1]]), tf.expand_dims(layer.kernel, 0))
    rows = tf.nn.bias_add(rows, layer.bias) if layer.use_bias else rows
    return _activation(layer, tf.reshape(rows, [*inputs.shape[:-1], layer.units]))


def _activation(layer: layers.Activation | layers.Dense, inputs: tf.Tensor) -> tf.Tensor:
    is_a_chain = layer.activation in (activations.gelu, tanh_gelu) and _is_fixed(inputs)
    return (_in_one_pass(layer.activation) if is_a_chain else layer.activation)(inputs)


def _layer_norm(layer: layers.LayerNormalization, inputs: tf.Tensor) -> tf.Tensor:
    if not (_is_fixed(inputs) and layer.scale and layer.center) or layer.rms_scaling:
        return type(layer).call(layer, inputs)
    normalize = _in_one_pass(keras.ops.layer_normalization, axis=tuple(layer.axis), epsilon=layer.epsilon)
    return tf.cast(normalize(inputs, layer.gamma.value, layer.beta.value), layer.compute_dtype)


def _is_fixed(inputs: Any) -> bool:
    """XLA would compile anew for each shape."""
    return isinstance(inputs, tf.Tensor) and inputs.shape.is_fully_defined()


@functools.cache
def _in_one_pass(function: Callable[..., tf.Tensor], **options: Any) -> Callable[..., tf.Tensor]:
    """XLA fuses a chain of elementwise ops. The backward pass repeats the chain, which beats storing its links."""

    def gradients(upstream: tf.Tensor, *arguments: tf.Tensor) -> list[tf.Tensor]:
        return tf.gradients(function(*arguments, **options), list(arguments), upstream)

    forward, backward = (
        tf.function(each, jit_compile=True, autograph=False)
        for each in (functools.partial(function, **options), gradients)
    )

    @tf.custom_gradient
    def fused(*arguments: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        with record.stop_recording():
            return forward(*arguments), lambda upstream: backward(upstream, *arguments)

    return lambda *arguments: fused(*map(tf.convert_to_tensor, arguments))
