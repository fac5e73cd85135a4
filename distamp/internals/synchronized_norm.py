"""Batch norm over the micro-batches of all ranks. Keras's own `synchronized` works only under tf.distribute."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import tensorflow as tf

Allreduce = Callable[[tf.Tensor, str], tf.Tensor]


def synchronized_among(layers: Iterable[keras.Layer]) -> list[keras.Layer]:
    norms = (layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization))
    return [layer for layer in norms if layer.synchronized and layer.trainable]


@contextlib.contextmanager
def synchronized(layers: Sequence[keras.Layer], allreduce: Allreduce, name: str) -> Iterator[None]:
    """For one forward pass. Ranks may trace at different times, so each collective is named by its place in it."""
    calls = itertools.count()

    def summed(tensor: tf.Tensor) -> tf.Tensor:
        label = f"{name}_{next(calls)}"

        @tf.custom_gradient
        def total(own: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            # Every rank's loss depends on this rank's statistics.
            return allreduce(own, label), lambda upstream: allreduce(upstream, f"{label}_back")

        return tf.ensure_shape(total(tensor), tensor.shape)

    for layer in layers:
        vars(layer)["_moments"] = functools.partial(_moments, layer, summed)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["_moments"]


def _moments(
    layer: keras.Layer, summed: Callable[[tf.Tensor], tf.Tensor], inputs: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    # float64, since a variance is about to be the difference of two large numbers.
    mean, variance = (tf.cast(tf.reshape(m, [-1]), tf.float64) for m in type(layer)._moments(layer, inputs, mask))
    count = tf.size(inputs, tf.int64) if mask is None else tf.math.count_nonzero(mask)
    own = tf.cast(count, tf.float64) * tf.stack([tf.ones_like(mean), mean, variance + tf.square(mean)])
    counts, sums, squares = tf.unstack(summed(own))
    return tf.cast(sums / counts, inputs.dtype), tf.cast(squares / counts - tf.square(sums / counts), inputs.dtype)
