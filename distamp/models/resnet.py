"""Residual networks (He et al. 2016)."""

import keras
from keras import layers

from distamp.models.images import batch_norm, convolution, image_input


def resnet20(input_shape: tuple[int, ...], num_outputs: int) -> keras.Model:
    """The paper's network for CIFAR-10, whose shortcuts have no weights."""
    inputs, x = image_input(input_shape)
    x = layers.ReLU()(batch_norm()(convolution(16)(x)))
    for width in (16, 32, 64):
        for _ in range(3):
            x = _basic_block(x, width)
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, layers.Dense(num_outputs)(x), name="resnet20")


def _basic_block(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
    added_channels = width - x.shape[-1]
    y = layers.ReLU()(batch_norm()(convolution(width, stride=2 if added_channels else 1)(x)))
    y = batch_norm()(convolution(width)(y))
    if added_channels:
        x = layers.AveragePooling2D(1, strides=2)(x)  # every second pixel, faster than a strided slice
        x = keras.ops.pad(x, [(0, 0), (0, 0), (0, 0), (0, added_channels)])
    return layers.ReLU()(layers.Add()([x, y]))


def resnet50(input_shape: tuple[int, ...], num_outputs: int) -> keras.Model:
    """Version 1.5, which strides in the 3x3 convolution. Each block starts as the identity (Goyal et al. 2017)."""
    inputs, x = image_input(input_shape)
    x = layers.ReLU()(_normed_convolution(x, 64, 7, stride=2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            x = _bottleneck(x, width, stride=2 if block == 0 and width > 64 else 1)
    head = layers.Dense(num_outputs, kernel_initializer=keras.initializers.RandomNormal(stddev=0.01))
    return keras.Model(inputs, head(layers.GlobalAveragePooling2D()(x)), name="resnet50")


def _bottleneck(x: keras.KerasTensor, width: int, stride: int) -> keras.KerasTensor:
    y = layers.ReLU()(_normed_convolution(x, width, 1))
    y = layers.ReLU()(_normed_convolution(y, width, 3, stride))
    y = _normed_convolution(y, 4 * width, 1, gamma="zeros")
    if x.shape[-1] != 4 * width:
        x = _normed_convolution(x, 4 * width, 1, stride)
    return layers.ReLU()(layers.Add()([x, y]))


def _normed_convolution(
    x: keras.KerasTensor, width: int, kernel: int, stride: int = 1, gamma: str = "ones"
) -> keras.KerasTensor:
    if stride > 1 and kernel > 1:  # "same" would pad one side more than the other, unlike the reference
        x = layers.ZeroPadding2D(kernel // 2)(x)
    initializer = keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
    padding = "same" if stride == 1 else "valid"
    x = layers.Conv2D(width, kernel, stride, padding, use_bias=False, kernel_initializer=initializer)(x)
    return batch_norm(1.001e-5, gamma)(x)  # the reference's 1e-5, as near as cuDNN allows
