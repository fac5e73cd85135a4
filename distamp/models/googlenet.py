"""GoogLeNet (Szegedy et al. 2015), with the paper's 5x5 branch, and without auxiliary heads or response norms."""

import keras
from keras import layers

from distamp.models.images import image_input, rectified_convolution

# The paper's table 1. For each module, the widths of: 1x1, 3x3's reduction, 3x3, 5x5's reduction, 5x5, the pool's 1x1.
_STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


def googlenet(input_shape: tuple[int, ...], num_outputs: int, dropout: float = 0.4) -> keras.Model:
    inputs, x = image_input(input_shape)
    x = layers.MaxPooling2D(3, 2, "same")(rectified_convolution(64, 7, stride=2)(x))
    x = rectified_convolution(192, 3)(rectified_convolution(64, 1)(x))
    for stage in _STAGES:
        x = layers.MaxPooling2D(3, 2, "same")(x)
        for widths in stage:
            x = _inception(x, *widths)
    x = layers.Dropout(dropout)(layers.GlobalAveragePooling2D()(x))
    head = layers.Dense(num_outputs, kernel_initializer=keras.initializers.RandomNormal(stddev=0.01))
    return keras.Model(inputs, head(x), name="googlenet")


def _inception(
    x: keras.KerasTensor, one: int, before_three: int, three: int, before_five: int, five: int, pooled: int
) -> keras.KerasTensor:
    branches = [
        rectified_convolution(one, 1)(x),
        rectified_convolution(three, 3)(rectified_convolution(before_three, 1)(x)),
        rectified_convolution(five, 5)(rectified_convolution(before_five, 1)(x)),
        rectified_convolution(pooled, 1)(layers.MaxPooling2D(3, 1, "same")(x)),
    ]
    return layers.Concatenate()(branches)
