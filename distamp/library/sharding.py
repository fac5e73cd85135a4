"""`distamp.shard`: one rank's part of the user's own arrays or tf.data.Dataset."""

import math
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from distamp.cluster import replicas
from distamp.cluster.collectives import HOST, Cluster
from distamp.cluster.launch import init
from distamp.data.pipeline import prefetched
from distamp.errors import DistampError

SHUFFLE_BUFFER = 10_000  # for a Dataset; arrays are shuffled whole
_EXAMPLES_COMPARED = 256
_shards: weakref.WeakSet[tf.data.Dataset] = weakref.WeakSet()


def shard(
    dataset: Any,
    batch_size: int,
    *,
    shuffle: bool = True,
    seed: int = 0,
    transform: Callable[..., Any] | None = None,
) -> tf.data.Dataset:
    """This rank's batches for one epoch, prefetched to its device. Call it on every rank.

    Every example is in exactly one rank's shard, and all ranks have the same number of batches. Their
    last batches may differ in size by one.

    Args:
        dataset: a finite Dataset of single examples, in the same order on all ranks; or arrays, as (x, y).
        batch_size: the examples in one rank's batch.
        transform: applied to each example of this rank alone, such as decoding and augmentation.
    """
    if not (isinstance(batch_size, int | np.integer) and batch_size >= 1):
        raise DistampError(f"batch_size should be a whole number from 1, not {batch_size!r}")
    cluster = init()
    with tf.device(HOST):
        if isinstance(dataset, tf.data.Dataset):
            examples, buffer, fetch = dataset, SHUFFLE_BUFFER, None
            count = _count(dataset)
            _require_same_order(cluster, count, dataset.take(_EXAMPLES_COMPARED))
        else:
            arrays = tf.nest.map_structure(tf.constant, tuple(dataset) if isinstance(dataset, list) else dataset)
            count = buffer = _common_length(arrays)
            # Indices are shuffled and batched, and then a whole batch is fetched at once.
            examples = tf.data.Dataset.range(count)
            fetch = _fetcher(arrays)
            _require_same_order(cluster, count, examples.take(_EXAMPLES_COMPARED).map(fetch))
        if count < cluster.size:
            raise DistampError(f"{count} examples cannot be split over {cluster.size} ranks")

        mine = examples.shard(cluster.size, cluster.rank)
        if shuffle:
            mine = mine.shuffle(buffer, seed=seed * cluster.size + cluster.rank)
        if transform:
            mine = (mine.map(fetch) if fetch else mine).map(transform, num_parallel_calls=cluster.threads)
        batches = _batch_evenly(mine, count, batch_size, cluster)
        if fetch and not transform:
            batches = batches.map(fetch)
    batches = prefetched(batches, cluster.device)
    _shards.add(batches)
    return batches


def is_shard(data: object) -> bool:
    return isinstance(data, tf.data.Dataset) and (data in _shards or any(map(is_shard, data._inputs())))


def _batch_evenly(mine: tf.data.Dataset, count: int, batch_size: int, cluster: Cluster) -> tf.data.Dataset:
    fewest, ranks_with_one_more = divmod(count, cluster.size)
    steps = math.ceil(fewest / batch_size)
    batches = mine.batch(batch_size)
    if cluster.rank < ranks_with_one_more and fewest % batch_size == 0:
        # A batch of its own for the extra example would be a step that other ranks do not take.
        batches = batches.rebatch([batch_size] * (steps - 1) + [batch_size + 1])
    return batches.apply(tf.data.experimental.assert_cardinality(steps))


def _fetcher(arrays: Any) -> Callable[[tf.Tensor], Any]:
    return lambda indices: tf.nest.map_structure(lambda array: tf.gather(array, indices), arrays)


def _count(dataset: tf.data.Dataset) -> int:
    count = int(dataset.cardinality())
    if count == tf.data.INFINITE_CARDINALITY:
        raise DistampError("distamp.shard needs a data set that ends; remove its .repeat()")
    return count if count >= 0 else int(dataset.reduce(np.int64(0), lambda seen, _: seen + 1))


def _common_length(arrays: Any) -> int:
    lengths = {len(array) for array in tf.nest.flatten(arrays)}
    if len(lengths) > 1:
        raise DistampError(f"distamp.shard needs arrays of one length, not of {sorted(lengths)}")
    return lengths.pop()


def _require_same_order(cluster: Cluster, count: int, first_examples: tf.data.Dataset) -> None:
    if cluster.size == 1:
        return
    # By the targets alone, since the inputs may be augmented at random.
    targets = [tf.nest.flatten(example)[-1] for example in first_examples]
    checksum = zlib.crc32(b"".join(tf.io.serialize_tensor(target).numpy() for target in targets))
    replicas.require_same(
        cluster,
        "data set or order of examples",
        (count, checksum),
        "give distamp.shard all the data, unshuffled, and leave random changes to its transform=",
    )
