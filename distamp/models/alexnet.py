"""AlexNet in its single-tower form (Krizhevsky 2014). Its dense layers make it the test of a network's bandwidth."""

import keras
from keras import layers

from distamp.models.images import image_input, rectified_convolution


def alexnet(input_shape: tuple[int, ...], num_outputs: int, dropout: float = 0.5) -> keras.Model:
    inputs, x = image_input(input_shape, smallest=63)
    x = _pool(rectified_convolution(64, 11, stride=4, padding="valid")(layers.ZeroPadding2D(2)(x)))
    x = _pool(rectified_convolution(192, 5)(x))
    for width in (384, 256, 256):
        x = rectified_convolution(width, 3)(x)
    x = layers.Flatten()(_pool(x))
    for _ in range(2):
        x = layers.Dense(4096, activation="relu")(layers.Dropout(dropout)(x))
    return keras.Model(inputs, layers.Dense(num_outputs)(x), name="alexnet")


def _pool(x: keras.KerasTensor) -> keras.KerasTensor:
    return layers.MaxPooling2D(3, 2)(x)
