"""The workloads' models, other than those that distamp has built in."""

import keras
from keras import layers

from distamp.models.gpt import gpt as gpt_family
from distamp.models.mlp import mlp


def gpt(input_shape, num_outputs):
    return gpt_family(input_shape, num_outputs, depth=4, width=256, heads=4)


def tiny(input_shape, num_outputs):
    return keras.Sequential(
        [keras.Input(input_shape), layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(num_outputs)]
    )


def wide(input_shape, num_outputs):
    return mlp(input_shape, num_outputs, hidden=(4096, 4096))


def mobilenet(input_shape, num_outputs):
    return keras.applications.MobileNetV2(input_shape, weights=None, classes=num_outputs, classifier_activation=None)


def efficientnet(input_shape, num_outputs):
    return keras.applications.EfficientNetB0(
        weights=None, input_shape=input_shape, classes=num_outputs, classifier_activation=None
    )


def lstm(input_shape, num_outputs):
    stack = [layers.Embedding(num_outputs, 128), layers.LSTM(256, return_sequences=True), layers.Dense(num_outputs)]
    return keras.Sequential([keras.Input(input_shape, dtype="int64"), *stack])


def vit(input_shape, num_outputs, width=128):
    inputs = keras.Input(input_shape)
    x = layers.Reshape((-1, width))(layers.Conv2D(width, 4, strides=4)(inputs))
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, width // 4)(normed, normed)
        hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dropout(0.1)(layers.Dense(width)(hidden))
    return keras.Model(inputs, layers.Dense(num_outputs)(layers.GlobalAveragePooling1D()(x)))
