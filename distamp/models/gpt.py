"""A decoder-only transformer with GPT-2's layout (Radford et al. 2019). The defaults are GPT-2 small."""

import math
from typing import Any

import keras
from keras import layers, ops

from distamp.errors import DistampError
from distamp.internals.attention import attend, gains_from_blocks
from distamp.internals.graphs import is_under_xla

_DEVIATION = 0.02


@keras.saving.register_keras_serializable("distamp")
def tanh_gelu(x: Any) -> Any:
    return keras.ops.gelu(x, approximate=True)


def gpt(
    input_shape: tuple[int, ...],
    num_outputs: int,
    depth: int = 12,
    width: int = 768,
    heads: int = 12,
    dropout: float = 0.0,
) -> keras.Model:
    if len(input_shape) != 1:
        raise DistampError(f"model.name: gpt needs rows of tokens, not examples of shape {input_shape}")
    if width % heads:
        raise DistampError(f"model.width={width} should be a multiple of model.heads={heads}")

    def dense(units: int, deviation: float = _DEVIATION) -> keras.Layer:
        return layers.Dense(units, kernel_initializer=keras.initializers.RandomNormal(stddev=deviation))

    def normed(x: keras.KerasTensor) -> keras.KerasTensor:
        return layers.LayerNormalization(epsilon=1e-5)(x)

    def added(x: keras.KerasTensor, branch: keras.KerasTensor) -> keras.KerasTensor:
        # Smaller, so that the sum of all branches starts at the same size at any depth.
        return x + layers.Dropout(dropout)(dense(width, _DEVIATION / math.sqrt(2 * depth))(branch))

    inputs = keras.Input(input_shape, dtype="int64")
    embedding = TiedEmbedding(num_outputs, input_shape[0], width)
    x = layers.Dropout(dropout)(embedding(inputs))
    for _ in range(depth):
        x = added(x, CausalAttention(heads)(dense(3 * width)(normed(x))))
        x = added(x, layers.Activation(tanh_gelu)(dense(4 * width)(normed(x))))
    return keras.Model(inputs, embedding(normed(x), to_logits=True), name="gpt")


@keras.saving.register_keras_serializable("distamp")
class TiedEmbedding(keras.Layer):
    """Tokens and their positions to vectors, and with the same table vectors to logits."""

    def __init__(self, vocabulary: int, context: int, width: int, **options: Any) -> None:
        super().__init__(**options)
        self.tokens, self.positions = (
            self.add_weight((rows, width), keras.initializers.RandomNormal(stddev=_DEVIATION), name=name)
            for name, rows in (("tokens", vocabulary), ("positions", context))
        )

    def call(self, x: Any, to_logits: bool = False) -> Any:
        if to_logits and is_under_xla():  # with a batch axis, XLA would store the table's gradient for each example
            rows = ops.matmul(ops.reshape(x, (-1, x.shape[2])), ops.transpose(self.tokens))
            return ops.reshape(rows, (-1, x.shape[1], rows.shape[1]))
        if to_logits:
            return ops.einsum("btw,vw->btv", x, self.tokens)
        # Looked up in fp32, so that the gradients of a frequent token are not added up in half precision.
        return ops.cast(ops.take(self.tokens.value, x, axis=0), self.compute_dtype) + self.positions


@keras.saving.register_keras_serializable("distamp")
class CausalAttention(keras.Layer):
    """Takes the queries, keys and values side by side."""

    def __init__(self, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self.heads = heads

    def call(self, x: Any) -> Any:
        context, width = x.shape[1], x.shape[2] // 3
        by_head = ops.transpose(ops.reshape(x, (-1, context, 3, self.heads, width // self.heads)), (2, 0, 3, 1, 4))
        queries, keys, values = ops.unstack(by_head)
        queries *= (width // self.heads) ** -0.5
        if gains_from_blocks(x, x):
            attended = attend(queries, keys, values, is_causal=True)
        else:
            scores = ops.cast(ops.einsum("bhqw,bhkw->bhqk", queries, keys), "float32")
            weights = ops.softmax(scores + (ops.tri(context, dtype="float32") - 1) * 1e9)
            attended = ops.matmul(ops.cast(weights, self.compute_dtype), values)
        return ops.reshape(ops.transpose(attended, (0, 2, 1, 3)), (-1, context, width))
