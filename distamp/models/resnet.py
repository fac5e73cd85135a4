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
