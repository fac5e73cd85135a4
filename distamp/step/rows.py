"""The gradient of a large embedding, which travels as the rows that the global batch has looked up."""

from collections.abc import Sequence

import tensorflow as tf

from distamp.cluster.collectives import Cluster
from distamp.internals import graphs
from distamp.internals.layers import Variable

type Gradient = tf.Tensor | tf.IndexedSlices | None
SMALLEST_TABLE = 2**18  # elements; below this, a second collective costs more than the zeros
MOST_LOOKUPS = 0.25  # by all ranks together, as a share of the table's rows


def choose_tables(cluster: Cluster, gradients: Sequence[Gradient], variables: Sequence[Variable]) -> list[int]:
    """The positions of the variables that are better sent as rows. Call it on all ranks, which then agree."""
    large = [
        i for i, variable in enumerate(variables) if tf.TensorShape(variable.shape).num_elements() >= SMALLEST_TABLE
    ]
    if not large:
        return []
    with graphs.outside_the_trace():
        by_rank = cluster.gather([_lookups(gradients[i]) for i in large])
    return [
        i
        for i, counts in zip(large, zip(*by_rank, strict=True), strict=True)
        if None not in counts and 0 < sum(counts) <= MOST_LOOKUPS * variables[i].shape[0]
    ]


def _lookups(gradient: Gradient) -> int | None:
    if isinstance(gradient, tf.IndexedSlices):
        return gradient.values.shape[0]
    return 0 if gradient is None else None


def as_rows(gradient: Gradient, variable: Variable) -> tuple[tf.Tensor, tf.Tensor]:
    """Row numbers, which may repeat, and their values. Another batch may give any kind of gradient."""
    if gradient is None:
        return tf.zeros([1], tf.int64), tf.zeros([1, *variable.shape[1:]])
    if isinstance(gradient, tf.IndexedSlices):
        return tf.cast(gradient.indices, tf.int64), gradient.values
    return tf.range(variable.shape[0], dtype=tf.int64), gradient


def sum_rows(
    cluster: Cluster, numbers: tf.Tensor, values: tf.Tensor, count: int, name: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """All ranks' row numbers, with each row's sum at the first place of its number and zeros at the others.

    A GPU adds repeated rows in no fixed order. With zeros that cannot matter, so the replicas keep the same bits.
    """
    is_in_table = (numbers >= 0) & (numbers < count)  # a GPU looks up zeros for others, and drops their gradient
    values *= tf.cast(tf.reshape(is_in_table, [-1, *[1] * (values.shape.rank - 1)]), values.dtype)
    everyone = cluster.allgather(numbers, f"{name}_numbers")
    places = tf.cumsum(tf.ones_like(everyone, tf.float64), exclusive=True)  # a GPU lacks these kernels for integers
    first_places = tf.gather(tf.math.unsorted_segment_min(places, everyone, count), numbers)
    own = tf.math.unsorted_segment_sum(values, tf.cast(first_places, tf.int64), tf.size(everyone))
    return everyone, cluster.allreduce(own, f"{name}_values")
