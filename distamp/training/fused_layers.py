"""Runs stock Keras layers on TensorFlow's fused kernels while a step is traced. The model is left as it was."""

import contextlib
import types
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

_SMALLEST_EPSILON = 1.001e-5  # cuDNN refuses less


@contextlib.contextmanager
def fused_layers(layers: Iterable[keras.Layer]) -> Iterator[None]:
    stock = [layer for layer in layers if type(layer) is keras.layers.BatchNormalization]
    fusable = [layer for layer in stock if not (layer.renorm or layer.synchronized or "call" in vars(layer))]
    for layer in fusable:
        vars(layer)["call"] = types.MethodType(_batch_norm, layer)
    try:
        yield
    finally:
        for layer in fusable:
            del vars(layer)["call"]


def _batch_norm(
    layer: keras.layers.BatchNormalization,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    """One kernel in the compute type, where Keras casts to fp32 and takes a dozen passes."""
    is_nhwc = inputs.shape.rank == 4 and layer.axis in (-1, 3) and layer.variable_dtype == "float32"
    if not (training and layer.trainable and is_nhwc and mask is None and layer.epsilon >= _SMALLEST_EPSILON):
        return type(layer).call(layer, inputs, training, mask)
    channels = inputs.shape[-1]
    outputs, mean, unbiased_variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma.value if layer.scale else tf.ones([channels]),
        offset=layer.beta.value if layer.center else tf.zeros([channels]),
        mean=tf.zeros([0]),
        variance=tf.zeros([0]),
        epsilon=layer.epsilon,
    )
    # Keras keeps the biased variance.
    count = tf.cast(tf.size(inputs, tf.int64) // channels, tf.float32)
    variance = unbiased_variance * ((count - 1) / count)
    for moving, value in ((layer.moving_mean.value, mean), (layer.moving_variance.value, variance)):
        moving.assign_add((value - moving) * (1 - layer.momentum))
    return tf.cast(outputs, layer.compute_dtype)
