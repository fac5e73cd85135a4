"""Attention under XLA whose memory grows with the context, and not with its square."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier

from distamp.internals import cudnn_attention, graphs

BLOCK = 512  # the queries whose scores exist at one time

# Gets a block's weights, its number, and the part of the mask that it has.
Finish = Callable[[tf.Tensor, int, tf.Tensor | None], tf.Tensor]


def gains_from_blocks(queries: Any, keys: Any) -> bool:
    """For tensors whose second axis is the context."""
    is_fixed = all(isinstance(each, tf.Tensor) and each.shape[1:].is_fully_defined() for each in (queries, keys))
    return is_fixed and (queries.shape[1] > BLOCK or cudnn_attention.is_wanted()) and graphs.is_under_xla()


def attend(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, *, is_causal: bool) -> tf.Tensor:
    """As `attend_in_blocks` does, or with cuDNN."""
    is_fused = cudnn_attention.can_attend(queries, keys, values, is_causal, attend_in_blocks)
    return (cudnn_attention.attend if is_fused else attend_in_blocks)(queries, keys, values, is_causal=is_causal)


def attend_in_blocks(
    queries: tf.Tensor,
    keys: tf.Tensor,
    values: tf.Tensor,
    *,
    is_causal: bool,
    mask: tf.Tensor | None = None,
    finish: Finish = lambda weights, number, mask: weights,
) -> tf.Tensor:
    """Takes (batch, head, context, width), with the queries scaled. The backward pass works the scores out again."""
    starts = range(0, queries.shape[2], BLOCK)

    def block(start: int, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        stop = min(start + BLOCK, queries.shape[2])
        seen = min(stop, keys.shape[2]) if is_causal else keys.shape[2]
        scores = tf.cast(tf.matmul(queries[:, :, start:stop], keys[:, :, :seen], transpose_b=True), wide)
        allowed = None if mask is None else (mask[:, :, start:stop] if mask.shape[2] != 1 else mask)[..., :seen]
        if is_causal:
            is_earlier = tf.range(seen) <= tf.range(start, stop)[:, None]
            allowed = is_earlier if allowed is None else allowed & is_earlier
        weights = tf.nn.softmax(scores if allowed is None else tf.where(allowed, scores, tf.constant(-1e30, wide)))
        return tf.matmul(finish(tf.cast(weights, values.dtype), start // BLOCK, allowed), values[:, :, :seen])

    @tf.custom_gradient
    def by_block(*operands: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            sums = [tf.zeros_like(each, wide) for each in operands]
            for start in starts:
                own, (upstream, *sums) = _after(operands, [upstream, *sums])
                with tf.GradientTape() as tape:
                    tape.watch(own)
                    attended = block(start, *own)
                gradients = tape.gradient(attended, own, upstream[:, :, start : start + BLOCK])
                sums = [total + tf.cast(gradient, wide) for total, gradient in zip(sums, gradients, strict=True)]
            return [tf.cast(total, each.dtype) for total, each in zip(sums, operands, strict=True)]

        blocks: list[tf.Tensor] = []
        for start in starts:
            own, blocks = _after(operands, blocks)
            blocks.append(block(start, *own))
        return tf.concat(blocks, axis=2), backward

    wide = tf.float64 if queries.dtype == tf.float64 else tf.float32
    return by_block(queries, keys, values)


def multi_head_attention(
    layer: keras.layers.MultiHeadAttention,
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    attention_mask: tf.Tensor | None = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """In the place of the stock layer's `_compute_attention`."""
    if return_attention_scores or query.shape.rank != 4 or not gains_from_blocks(query, key):
        options = attention_mask, training, return_attention_scores, use_causal_mask
        return type(layer)._compute_attention(layer, query, key, value, *options)
    mask = None if attention_mask is None else tf.cast(attention_mask, tf.bool)
    while mask is not None and mask.shape.rank < 4:
        mask = tf.expand_dims(mask, -3)
    seed = layer._dropout_layer.seed_generator.next() if layer.dropout and training else None

    def finish(weights: tf.Tensor, number: int, allowed: tf.Tensor | None) -> tf.Tensor:
        if layer.dropout and allowed is not None:  # only then does Keras give a fully masked query no weights
            weights = tf.where(allowed, weights, tf.zeros_like(weights))
        if seed is None:
            return weights
        return tf.nn.experimental.stateless_dropout(weights, layer.dropout, tf.random.fold_in(seed, number))

    by_head = (tf.transpose(each, (0, 2, 1, 3)) for each in (query * layer._inverse_sqrt_key_dim, key, value))
    if mask is None and seed is None:
        attended = attend(*by_head, is_causal=use_causal_mask)
    else:
        attended = attend_in_blocks(*by_head, is_causal=use_causal_mask, mask=mask, finish=finish)
    return tf.transpose(attended, (0, 2, 1, 3)), None


def _after(operands: Sequence[tf.Tensor], earlier: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Both as they are. XLA can neither start on the operands before the others exist, nor reuse its work on them."""
    passed = _barrier(*operands, *earlier)
    return list(passed[: len(operands)]), list(passed[len(operands) :])


@tf.custom_gradient
def _barrier(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Sequence[tf.Tensor]]]:
    passed = xla_optimization_barrier(list(tensors))
    for tensor, same in zip(tensors, passed, strict=True):
        same.set_shape(tensor.shape)
    return list(passed), lambda *upstream: upstream
