"""Batches examples of different lengths, padded with zeros to one of a few sizes, so that XLA compiles rarely."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from distamp.structure import leaves, like, map_leaves

# From 64 on, each is at most half again as long as the one before.
SIZES = (16, 32, *(size for power in range(6, 24) for size in (2**power, 3 * 2 ** (power - 1))))


def varies(specs: Any) -> bool:
    return any(None in tuple(spec.shape) for spec in leaves(specs))


def with_padding_weights(example: Any) -> Any:
    """Gives targets of varying length a weight at each position, which the padding then leaves at 0."""
    if not (isinstance(example, tuple) and len(example) in (2, 3) and varies(example[1])):
        return example
    inputs, targets, *weights = example

    def weigh(target: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        axes = max((axis + 1 for axis, size in enumerate(target.shape) if size is None), default=0)
        weight = tf.cast(weight, tf.float32)
        if weight.shape.rank >= axes:
            return weight
        ones = tf.ensure_shape(tf.ones(tf.shape(target)[:axes]), target.shape[:axes])
        return ones * weight[(..., *[None] * (axes - weight.shape.rank))]

    return inputs, targets, map_leaves(weigh, targets, like(targets, weights[0] if weights else 1.0))


def padded_to_size(batch: Any, sizes: Sequence[int] = ()) -> Any:
    """A length beyond the last of the `sizes` stays as it is."""
    choices = tf.constant(sorted(sizes) or SIZES)

    def pad(tensor: tf.Tensor) -> tf.Tensor:
        if None not in tensor.shape.as_list()[1:]:
            return tensor
        lengths = tf.shape(tensor)
        padded = tf.gather(choices, tf.minimum(tf.searchsorted(choices, lengths), choices.shape[0] - 1))
        is_padded = [axis > 0 and size is None for axis, size in enumerate(tensor.shape)]
        added = tf.where(is_padded, tf.maximum(padded - lengths, 0), 0)
        filler = tf.zeros((), tensor.dtype)
        return tf.ensure_shape(
            tf.pad(tensor, tf.stack([0 * added, added], axis=1), constant_values=filler), tensor.shape
        )

    return map_leaves(pad, batch)
