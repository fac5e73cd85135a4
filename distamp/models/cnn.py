"""A small convolutional network."""

from collections.abc import Sequence

import keras
from keras import layers

from distamp.models.images import batch_norm, convolution, image_input


def cnn(
    input_shape: tuple[int, ...],
    num_outputs: int,
    widths: Sequence[int] = (32, 64),
    depth: int = 1,
    hidden: int = 128,
    dropout: float = 0.0,
) -> keras.Model:
    """A stage of `depth` convolutions for each width, each stage halving the image, then a dense layer."""
    inputs, x = image_input(input_shape)
    for width in widths:
        for layer in range(1, depth + 1):
            x = convolution(width)(x)
            if layer == depth:
                x = layers.MaxPooling2D(padding="same")(x)  # first, which leaves a quarter to normalise
            x = layers.ReLU()(batch_norm()(x))
    x = layers.Dropout(dropout)(layers.Flatten()(x))
    if hidden:
        x = layers.Dropout(dropout)(layers.Dense(hidden, activation="relu")(x))
    return keras.Model(inputs, layers.Dense(num_outputs)(x), name="cnn")
