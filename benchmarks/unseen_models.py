"""Models that are timed and never profiled or tuned for, so that their figures say what a user's own model gets."""

import keras
import numpy as np
from keras import layers, ops


def convnet(input_shape, num_outputs):
    x = inputs = keras.Input(input_shape)
    for width in (24, 48, 96):
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.MaxPooling2D()(x)
    x = layers.Dropout(0.3)(layers.Dense(200, "relu")(layers.Flatten()(x)))
    return keras.Model(inputs, layers.Dense(num_outputs)(x))


def densenet(input_shape, num_outputs, growth=12):
    """DenseNet-BC with 40 layers (Huang et al., 2017)."""

    def activated(x):
        return layers.ReLU()(layers.BatchNormalization()(x))

    def convolved(x, width, kernel):
        return layers.Conv2D(width, kernel, padding="same", use_bias=False)(activated(x))

    inputs = keras.Input(input_shape)
    x = layers.Conv2D(2 * growth, 3, padding="same", use_bias=False)(inputs)
    for stage in range(3):
        if stage:
            x = layers.AveragePooling2D(2)(convolved(x, x.shape[-1] // 2, 1))
        for _ in range(6):
            x = layers.Concatenate()([x, convolved(convolved(x, 4 * growth, 1), growth, 3)])
    return keras.Model(inputs, layers.Dense(num_outputs)(layers.GlobalAveragePooling2D()(activated(x))))


def unet(input_shape, num_outputs):
    """A U-Net with group norm and SiLU, as in diffusion models. It is pooled, since the data has one label an image."""

    def block(x, width):
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same")(x)
            x = layers.Activation("silu")(layers.GroupNormalization(8)(x))
        return x

    x = inputs = keras.Input(input_shape)
    skips = []
    for width in (40, 80):
        skips.append(block(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 120)
    for width in (80, 40):
        x = block(layers.Concatenate()([layers.Conv2DTranspose(width, 2, 2)(x), skips.pop()]), width)
    return keras.Model(inputs, layers.Dense(num_outputs)(layers.GlobalAveragePooling2D()(x)))


def mixer(input_shape, num_outputs, width=200):
    """MLP-Mixer (Tolstikhin et al., 2021)."""

    def mixed(x, hidden):
        return layers.Dense(x.shape[-1])(layers.Dense(hidden, "gelu")(x))

    inputs = keras.Input(input_shape)
    x = layers.Reshape((-1, width))(layers.Conv2D(width, 4, strides=4)(inputs))
    for _ in range(4):
        by_channel = layers.Permute((2, 1))(layers.LayerNormalization()(x))
        x = x + layers.Permute((2, 1))(mixed(by_channel, width // 2))
        x = x + mixed(layers.LayerNormalization()(x), 4 * width)
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))
    return keras.Model(inputs, layers.Dense(num_outputs)(x))


class GlobalResponseNorm(layers.Layer):
    def build(self, shape):
        self.gamma = self.add_weight(shape=shape[-1:], initializer="zeros", name="gamma")
        self.beta = self.add_weight(shape=shape[-1:], initializer="zeros", name="beta")

    def call(self, x):
        size = ops.sqrt(ops.sum(ops.square(x), axis=(1, 2), keepdims=True) + 1e-6)
        return x + self.gamma * (x * (size / ops.mean(size, axis=-1, keepdims=True))) + self.beta


def convnext(input_shape, num_outputs):
    """The first three stages of ConvNeXt V2 at its smallest widths (Woo et al., 2023)."""
    inputs = keras.Input(input_shape)
    x = layers.LayerNormalization()(layers.Conv2D(40, 4, strides=4)(inputs))
    for width, depth in ((40, 2), (80, 2), (160, 4)):
        if width != x.shape[-1]:
            x = layers.Conv2D(width, 2, strides=2)(layers.LayerNormalization()(x))
        for _ in range(depth):
            normed = layers.LayerNormalization()(layers.DepthwiseConv2D(7, padding="same")(x))
            x = x + layers.Dense(width)(GlobalResponseNorm()(layers.Dense(4 * width, "gelu")(normed)))
    x = layers.LayerNormalization()(layers.GlobalAveragePooling2D()(x))
    return keras.Model(inputs, layers.Dense(num_outputs)(x))


class GatedGraphConvolution(layers.Layer):
    """The nodes lie on a square grid that wraps round, and each hears its eight neighbours."""

    def build(self, shape):
        side = round(shape[1] ** 0.5)
        grid = np.arange(shape[1], dtype="int32").reshape(side, side)
        shifts = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right]
        self.neighbours = np.stack([np.roll(grid, shift, (0, 1)).ravel() for shift in shifts], axis=1)
        self.project = layers.Dense(4 * shape[-1])
        self.project.build(shape)

    def call(self, x):
        own, message, query, key = ops.split(self.project(x), 4, axis=-1)
        gates = ops.sigmoid(ops.expand_dims(query, 2) + ops.take(key, self.neighbours, axis=1))
        heard = ops.sum(gates * ops.take(message, self.neighbours, axis=1), axis=2)
        return own + heard / (ops.sum(gates, axis=2) + 1e-6)


def graphnet(input_shape, num_outputs, width=70):
    """A residual gated graph network (Bresson and Laurent, 2017) whose nodes are an image's patches."""
    inputs = keras.Input(input_shape)
    x = layers.Reshape((-1, width))(layers.Conv2D(width, 4, strides=4)(inputs))
    for _ in range(4):
        x = x + layers.ReLU()(layers.BatchNormalization()(GatedGraphConvolution()(x)))
    x = layers.Dense(width // 2, "relu")(layers.GlobalAveragePooling1D()(x))
    return keras.Model(inputs, layers.Dense(num_outputs)(x))


class GatedTanh(layers.Layer):
    def call(self, x):
        signal, gate = ops.split(x, 2, axis=-1)
        return ops.tanh(signal) * ops.sigmoid(gate)


def wavenet(input_shape, num_outputs, width=100, depth=8):
    """WaveNet's gated, dilated, causal convolutions (van den Oord et al., 2016)."""
    inputs = keras.Input(input_shape, dtype="int64")
    x, skips = layers.Embedding(num_outputs, width)(inputs), []
    for level in range(depth):
        gated = GatedTanh()(layers.Conv1D(2 * width, 2, padding="causal", dilation_rate=2**level)(x))
        skips.append(layers.Conv1D(2 * width, 1)(gated))
        if level < depth - 1:
            x = x + layers.Conv1D(width, 1)(gated)
    x = layers.Conv1D(2 * width, 1, activation="relu")(layers.ReLU()(layers.Add()(skips)))
    return keras.Model(inputs, layers.Conv1D(num_outputs, 1)(x))


class GatedLinear(layers.Layer):
    def call(self, x):
        signal, gate = ops.split(x, 2, axis=-1)
        return signal * ops.sigmoid(gate)


def conformer(input_shape, num_outputs, width=144, heads=4):
    """Conformer blocks (Gulati et al., 2020) as a tagger. Only the convolutions tell it of positions."""

    def feed_forward(x):
        return layers.Dense(width)(layers.Dense(4 * width, "silu")(x))

    def attention(x):
        return layers.MultiHeadAttention(heads, width // heads)(x, x)

    def convolution(x):
        x = layers.DepthwiseConv1D(15, padding="same")(GatedLinear()(layers.Dense(2 * width)(x)))
        return layers.Dense(width)(layers.Activation("silu")(layers.BatchNormalization()(x)))

    inputs = keras.Input(input_shape, dtype="int64")
    x = layers.Embedding(num_outputs, width)(inputs)
    for _ in range(3):
        for branch in (feed_forward, attention, convolution, feed_forward):
            change = layers.Dropout(0.1)(branch(layers.LayerNormalization()(x)))
            x = x + (0.5 * change if branch is feed_forward else change)
        x = layers.LayerNormalization()(x)
    return keras.Model(inputs, layers.Dense(num_outputs)(x))
