"""A multi-layer perceptron."""

from collections.abc import Sequence

import keras
from keras import layers


def mlp(
    input_shape: tuple[int, ...], num_outputs: int, hidden: Sequence[int] = (1024, 1024), dropout: float = 0.0
) -> keras.Model:
    inputs = keras.Input(input_shape)
    x = layers.Flatten()(inputs)
    for width in hidden:
        x = layers.Dropout(dropout)(layers.Dense(width, activation="relu")(x))
    return keras.Model(inputs, layers.Dense(num_outputs)(x), name="mlp")
