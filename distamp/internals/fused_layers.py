"""Runs stock Keras layers on faster kernels while a step is traced. The model is left as it was."""

import contextlib
import functools
import math
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import activations, layers
from tensorflow.python.eager import forwardprop_util, record

from distamp.internals.attention import multi_head_attention

_SMALLEST_EPSILON = 1.001e-5  # cuDNN refuses less


@keras.saving.register_keras_serializable("distamp")
def tanh_gelu(x: Any) -> Any:
    return keras.ops.gelu(x, approximate=True)


@contextlib.contextmanager
def fused_layers(stock: Iterable[keras.Layer], *, on_gpu: bool = False, xla: bool = False) -> Iterator[None]:
    """Subclasses keep their own code. XLA fuses all but attention by itself."""
    method = "_compute_attention" if xla else "call"
    calls: dict[type, Callable[..., Any]] = {layers.BatchNormalization: _batch_norm}
    if xla:
        calls = {layers.MultiHeadAttention: multi_head_attention}
    elif not on_gpu:
        calls |= {
            layers.Dense: _dense,
            layers.EinsumDense: _einsum_dense,
            layers.Conv2D: _convolution,
            layers.DepthwiseConv2D: _depthwise,
            layers.Activation: _activation,
            layers.LayerNormalization: _layer_norm,
        }
    fusable = [layer for layer in stock if type(layer) in calls and method not in vars(layer)]
    for layer in fusable:
        vars(layer)[method] = types.MethodType(calls[type(layer)], layer)
    try:
        yield
    finally:
        for layer in fusable:
            del vars(layer)[method]


def _batch_norm(
    layer: layers.BatchNormalization, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
) -> tf.Tensor:
    """One kernel in the compute type, where Keras casts to fp32 and takes a dozen passes."""
    is_nhwc = inputs.shape.rank == 4 and layer.axis in (-1, 3) and layer.variable_dtype == "float32"
    is_plain = mask is None and not (layer.renorm or layer.synchronized) and layer.epsilon >= _SMALLEST_EPSILON
    is_supported = inputs.dtype in (tf.float16, tf.bfloat16, tf.float32) and not _in_forward_mode(inputs)
    if not (training and layer.trainable and is_nhwc and is_plain and is_supported):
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
    if not _is_plain(layer, inputs) or inputs.shape.rank < 2:
        return type(layer).call(layer, inputs, training)
    return _product(layer, inputs, [*inputs.shape[:-1], layer.units], inner=inputs.shape[-1])


def _einsum_dense(layer: layers.EinsumDense, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
    """Attention's projections sum the input's last axes against the kernel's first, as `Dense` does."""
    axes = re.fullmatch(r"(\w+?)(\w+),\2(\w+)->\1(\3)", layer.equation)
    if not (axes and _is_plain(layer, inputs) and layer.bias_axes in (None, axes[3])):
        return type(layer).call(layer, inputs, training)
    rows, summed = len(axes[1]), len(axes[2])
    shape = [*inputs.shape[:rows], *layer.kernel_shape[summed:]]
    return _product(layer, inputs, shape, inner=math.prod(inputs.shape[rows:]))


def _convolution(layer: layers.Conv2D, inputs: tf.Tensor) -> tf.Tensor:
    """A 1x1 kernel is a matrix, and as one it has a faster gradient."""
    is_pointwise = layer.kernel_size == layer.strides == (1, 1) and layer.groups == 1
    if not (is_pointwise and layer.data_format == "channels_last" and _is_plain(layer, inputs)):
        return type(layer).call(layer, inputs)
    return _product(layer, inputs, [*inputs.shape[:-1], layer.filters], inner=inputs.shape[-1])


def _product(layer: keras.Layer, inputs: tf.Tensor, shape: list[int], *, inner: int) -> tf.Tensor:
    rows, kernel = tf.reshape(inputs, [-1, inner]), tf.reshape(layer.kernel, [inner, -1])
    if inputs.dtype == tf.float32 and inputs.shape.rank > 2:  # oneDNN's plain product is slow on many rows of 2**n
        rows, kernel = tf.expand_dims(rows, 0), tf.expand_dims(kernel, 0)
    rows = tf.matmul(rows, kernel)
    if layer.bias is not None:
        rows = tf.nn.bias_add(rows, tf.reshape(layer.bias, [-1]))
    if layer.activation is activations.relu:  # next to the product, oneDNN makes one op of them
        return tf.reshape(tf.nn.relu(rows), shape)
    return _activation(layer, tf.reshape(rows, shape))


def _depthwise(layer: layers.DepthwiseConv2D, inputs: tf.Tensor) -> tf.Tensor:
    """In bf16, oneDNN has fast gradients for one shape alone. The others take up to 100 times as long as in fp32."""
    if not (_is_plain(layer, inputs) and layer.data_format == "channels_last" and inputs.dtype == tf.bfloat16):
        return type(layer).call(layer, inputs)
    if (layer.kernel_size, layer.strides, layer.depth_multiplier) == ((3, 3), (1, 1), 1) and min(inputs.shape[1:3]) > 2:
        return type(layer).call(layer, inputs)
    wide = (tf.cast(each, tf.float32) for each in (inputs, layer.kernel))
    outputs = keras.ops.depthwise_conv(*wide, layer.strides, layer.padding, layer.data_format, layer.dilation_rate)
    outputs = tf.cast(outputs, inputs.dtype)
    return _activation(layer, tf.nn.bias_add(outputs, layer.bias) if layer.use_bias else outputs)


def _activation(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    is_a_chain = layer.activation in (activations.gelu, tanh_gelu, activations.silu) and _is_fixed(inputs)
    if is_a_chain and inputs.dtype.is_floating and not _in_forward_mode(inputs):
        return _in_one_pass(layer.activation)(inputs)
    return layer.activation(inputs)


def _layer_norm(layer: layers.LayerNormalization, inputs: tf.Tensor) -> tf.Tensor:
    is_plain = layer.scale and layer.center and not layer.rms_scaling and _is_fixed(inputs) and inputs.dtype.is_floating
    if not is_plain or _in_forward_mode(inputs):
        return type(layer).call(layer, inputs)
    normalize = _in_one_pass(keras.ops.layer_normalization, axis=tuple(layer.axis), epsilon=layer.epsilon)
    return tf.cast(normalize(inputs, layer.gamma.value, layer.beta.value), layer.compute_dtype)


def _is_plain(layer: keras.Layer, inputs: Any) -> bool:
    return _is_fixed(inputs) and inputs.dtype == layer.compute_dtype and not layer.quantization_mode


def _in_forward_mode(inputs: tf.Tensor) -> bool:
    """Whether any forward-mode derivative is being taken, which the fused kernels cannot give."""
    return bool(forwardprop_util.pack_tangents([inputs]).indices)  # one entry for each active accumulator


def _is_fixed(inputs: Any) -> bool:
    """XLA would compile anew for each shape."""
    return isinstance(inputs, tf.Tensor) and inputs.shape.is_fully_defined()


@functools.cache
def _in_one_pass(function: Callable[..., tf.Tensor], **options: Any) -> Callable[..., tf.Tensor]:
    """XLA fuses a chain of elementwise ops. The backward pass repeats the chain, which beats storing its links."""

    def in_fp32(*arguments: tf.Tensor) -> tf.Tensor:  # or XLA rounds after each link, which takes most of the time
        wide = tf.float64 if arguments[0].dtype == tf.float64 else tf.float32
        return tf.cast(function(*(tf.cast(each, wide) for each in arguments), **options), arguments[0].dtype)

    def gradients(upstream: tf.Tensor, *arguments: tf.Tensor) -> list[tf.Tensor]:
        return tf.gradients(in_fp32(*arguments), list(arguments), upstream)

    forward, backward = (tf.function(each, jit_compile=True, autograph=False) for each in (in_fp32, gradients))

    @tf.custom_gradient
    def fused(*arguments: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        with record.stop_recording():
            return forward(*arguments), lambda upstream: backward(upstream, *arguments)

    return lambda *arguments: fused(*map(tf.convert_to_tensor, arguments))
