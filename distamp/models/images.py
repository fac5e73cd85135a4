"""What the image models share."""

import keras

from distamp.errors import DistampError


def image_input(input_shape: tuple[int, ...], smallest: int = 1) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    """The model's input, and the same with a channel axis if it had none."""
    if len(input_shape) not in (2, 3):
        raise DistampError(f"model.name: this model needs images, not examples of shape {input_shape}; try mlp")
    if min(input_shape[:2]) < smallest:
        raise DistampError(f"model.name: this model needs images of {smallest} pixels a side, not {input_shape[:2]}")
    inputs = keras.Input(input_shape)
    return inputs, inputs if len(input_shape) == 3 else keras.layers.Reshape((*input_shape, 1))(inputs)


def convolution(width: int, stride: int = 1) -> keras.Layer:
    # No bias, since the batch norm that follows would cancel it.
    return keras.layers.Conv2D(width, 3, stride, "same", use_bias=False, kernel_initializer="he_normal")


def rectified_convolution(width: int, kernel: int, stride: int = 1, padding: str = "same") -> keras.Layer:
    return keras.layers.Conv2D(width, kernel, stride, padding, activation="relu", kernel_initializer="he_normal")


def batch_norm(epsilon: float = 1e-4, gamma: str = "ones") -> keras.Layer:
    # Keras's 0.99 would lag far behind the weights in the few updates of a large-batch run.
    return keras.layers.BatchNormalization(momentum=0.9, epsilon=epsilon, gamma_initializer=gamma)
