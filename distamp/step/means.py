"""Means whose divisor is that of the global batch, though each rank sees only its own micro-batch.

A step averages the micro-batches' losses by their numbers of examples. A mean over real tokens, or by weights, is
multiplied by the factor that makes that average equal to the mean over the whole batch.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from distamp import batch
from distamp.errors import DistampError
from distamp.internals import graphs, losses

# From a micro-batch's divisor, or None for a sum, to the factor for its mean.
Factor = Callable[[tf.Tensor | None], tf.Tensor]


class _Active(threading.local):
    factor: Factor | None = None  # while a step computes a loss
    # Where such a mean has last been made under a tape that is not a step's: in a graph, or eagerly.
    taped_in: object = False


active = _Active()


class Weighted(NamedTuple):
    """Values with a first axis for the example, and weights for some of their first axes, or None."""

    values: tf.Tensor
    weights: tf.Tensor | None = None

    def sums(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The weighted total, and the total weight."""
        values = tf.cast(self.values, tf.float32)
        if self.weights is None:
            return tf.reduce_sum(values), tf.cast(tf.size(values, tf.int64), tf.float32)
        weights = tf.broadcast_to(aligned(self.weights, values), tf.shape(values))
        # Padding may hold anything, and 0 times NaN is NaN.
        return tf.reduce_sum(tf.where(weights != 0, values, 0.0) * weights), tf.reduce_sum(weights)


def mean(values: Any, weights: Any = None) -> tf.Tensor:
    """The mean over the global batch, by `weights`, or else by those of the batch. Add such means up as you like."""
    return mean_of(Weighted(tf.convert_to_tensor(values), batch_weights() if weights is None else weights))


def mean_of(weighted: Weighted) -> tf.Tensor:
    if weighted.weights is None:
        return tf.reduce_mean(tf.cast(weighted.values, tf.float32))
    weighted_sum, count = weighted.sums()
    return _adjusted(tf.math.divide_no_nan(weighted_sum, count), count)


def total(values: tf.Tensor) -> tf.Tensor:
    """The sum over the global batch."""
    return _adjusted(tf.reduce_sum(values), None)


def batch_weights() -> tf.Tensor | None:
    weights = batch.current.batch.weights if batch.current.batch else None
    if weights is not None and tf.nest.is_nested(weights):
        raise DistampError("the batch has weights for each head; pass one of them, as in distamp.mean(values, weights)")
    return weights


def aligned(weights: Any, values: tf.Tensor) -> tf.Tensor:
    """The weights in fp32, with the axes that they need to be multiplied with the values."""
    weights = tf.cast(weights, tf.float32)
    while weights.shape.rank > max(values.shape.rank, 1) and weights.shape[-1] == 1:
        weights = weights[..., 0]
    sizes = zip(weights.shape, values.shape, strict=False)
    if weights.shape.rank > values.shape.rank or any(None not in (a, b) and a not in (1, b) for a, b in sizes):
        raise DistampError(
            f"weights of shape {weights.shape} do not fit values of shape {values.shape}; "
            "give a value for each weight, and leave the mean to distamp"
        )
    return weights[(..., *[None] * (values.shape.rank - weights.shape.rank))]


def _adjusted(loss: tf.Tensor, divisor: tf.Tensor | None) -> tf.Tensor:
    if active.factor:
        return loss * tf.cast(active.factor(divisor), loss.dtype)
    if graphs.is_taped(loss):
        active.taped_in = graphs.current_graph()
    return loss


losses.adjust_reductions(_adjusted)
