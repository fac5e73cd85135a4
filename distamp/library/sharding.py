"""`distamp.shard`: one rank's part of the user's own arrays or tf.data.Dataset."""

import functools
import math
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distamp.cluster import replicas
from distamp.cluster.devices import HOST
from distamp.cluster.launch import init
from distamp.data.padding import padded_to_size, varies, with_padding_weights
from distamp.data.pipeline import prefetched
from distamp.data.sampler import Sampler
from distamp.data.source import Array, as_batch
from distamp.data.user_pipeline import UserPipeline, shuffled
from distamp.errors import DistampError
from distamp.internals.datasets import stages_of
from distamp.internals.randomness import global_seed
from distamp.step import context
from distamp.structure import leaves, map_leaves

_EXAMPLES_COMPARED = 256
_MOST_INPUTS = 32  # a longer list of arrays is one of examples
_plain = tf.autograph.experimental.do_not_convert
_shards: weakref.WeakKeyDictionary[tf.data.Dataset, Epochs] = weakref.WeakKeyDictionary()


def shard(
    dataset: Any,
    batch_size: int,
    *,
    shuffle: bool = True,
    seed: int = 0,
    transform: Callable[..., Any] | None = None,
    lengths: Sequence[int] = (),
) -> tf.data.Dataset:
    """This rank's batches for one epoch, prefetched to its device. Call it on every rank.

    Every example is in exactly one rank's shard, and all ranks have the same number of batches. Their
    last batches may differ in size by one.

    Args:
        dataset: a finite Dataset of single examples, in the same order on all ranks; or arrays, as (x, y).
        batch_size: the examples in one rank's batch.
        transform: applied to each example of this rank alone, such as decoding and augmentation.
        lengths: that sequences are padded to, in place of the usual ones.
    """
    if not (isinstance(batch_size, int | np.integer) and batch_size >= 1):
        raise DistampError(f"batch_size should be a whole number from 1, not {batch_size!r}")
    with tf.device(HOST):
        epochs = Epochs(_as_dataset(dataset), int(batch_size), shuffle, seed, transform, lengths)
        batches = prefetched(epochs.batches(), init().device)
    _shards[batches] = epochs
    return batches


def epochs_of(data: object) -> Epochs | None:
    """If the data is a shard, or is made from one."""
    stages = stages_of(data) if isinstance(data, tf.data.Dataset) else []
    return next((_shards[stage] for stage in stages if stage in _shards), None)


class Epochs:
    """Each pass over its batches is the next epoch."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        batch_size: int,
        shuffle: bool,
        seed: int,
        transform: Callable[..., Any] | None,
        lengths: Sequence[int],
    ) -> None:
        self._cluster = cluster = init()
        self.source = UserPipeline(dataset, transform)
        self.batch_size, self.count, self._lengths = batch_size, len(self.source), lengths
        self._seed = (seed + 1_000_003 * cluster.gather(global_seed())[0]) % 2**32
        self._is_shuffled = shuffle or self.source.was_shuffled
        if self.count < cluster.size:
            raise DistampError(f"{self.count} examples cannot be split over {cluster.size} ranks")
        self.fingerprint = f"{self.count} examples, checksum {self._checksum():08x}"
        fix = "give distamp.shard all the data, unshuffled, and leave random changes to its transform="
        replicas.require_same(cluster, "data set or order of examples", self.fingerprint, fix)
        self.steps = math.ceil(self.count // cluster.size / batch_size)
        self.next_epoch = 0
        # Only if all ranks are known to be in the same epoch may they trade examples between epochs.
        self.is_in_step = False
        self.has_padding_weights = False

    def batches(self) -> tf.data.Dataset:
        def start(_: tf.Tensor) -> list[tf.Tensor]:
            epoch, order = tf.numpy_function(self._start_epoch, [], [tf.int64, tf.int64])
            return [tf.ensure_shape(epoch, []), tf.ensure_shape(order, [None])]

        source = self.source
        self._buffer = source.shuffle_buffer(self._cluster.size) if self._is_shuffled and not source.gather else 1
        assert source.specs is not None  # which must be known before a map is traced
        epochs = tf.data.Dataset.range(1).map(_plain(start)).flat_map(_plain(self._epoch))
        return epochs.apply(tf.data.experimental.assert_cardinality(self.steps))

    @functools.cached_property
    def bad_example(self) -> str | None:
        """The first that holds NaN or inf. Finding it may take a pass over all the data."""
        index = self.source.first_bad_example()
        return None if index is None else f"example {index}"

    def _start_epoch(self) -> tuple[np.int64, Array]:
        """For arrays, also the indices of this rank's examples."""
        epoch, rank, ranks = self.next_epoch, self._cluster.rank, self._cluster.size
        self.next_epoch += 1
        context.active.last_read = weakref.ref(self)
        mine = np.arange(rank, self.count if self.source.gather else 0, ranks)
        if self._is_shuffled and self.source.gather and self.is_in_step:
            mine = Sampler(self.count, self._seed).indices(epoch * self.count + mine)
        elif self._is_shuffled and self.source.gather:
            mine = mine[
                Sampler(len(mine), (self._seed * ranks + rank) % 2**32).indices(
                    epoch * len(mine) + np.arange(len(mine))
                )
            ]
        return np.int64(epoch), mine

    def _epoch(self, epoch: tf.Tensor, order: tf.Tensor) -> tf.data.Dataset:
        source, cluster = self.source, self._cluster
        if source.is_plain:  # indices are batched, and then a whole batch is fetched at once
            return self._batched(tf.data.Dataset.from_tensor_slices(order)).map(_plain(lambda i: source.gather(i)))
        if source.gather:
            mine = tf.data.Dataset.from_tensor_slices((order, order))
        else:
            mine = source.records.enumerate().shard(cluster.size, cluster.rank)
            seed = (self._seed * cluster.size + cluster.rank) * 100_003 + epoch
            mine = shuffled(mine, self._buffer, seed) if self._is_shuffled else mine
        example = _plain(lambda index, record: source.example(record, self._seed, epoch * self.count + index))
        return self._batched(mine.map(example, cluster.threads, deterministic=True))

    def _batched(self, examples: tf.data.Dataset) -> tf.data.Dataset:
        # A batch of its own for a rank's one extra example would be a step that other ranks do not take.
        size, last = self.batch_size, self.steps - 1
        if not varies(examples.element_spec):
            own = len(range(self._cluster.rank, self.count, self._cluster.size))
            batches = examples.batch(size)
            return batches.rebatch([size] * last + [size + 1]) if own > size * self.steps else batches
        weighted = examples.map(
            _plain(lambda *parts: with_padding_weights(parts if isinstance(examples.element_spec, tuple) else parts[0]))
        )
        self.has_padding_weights = weighted.element_spec != examples.element_spec
        batches = weighted.enumerate().group_by_window(
            _plain(lambda number, _: tf.minimum(number // size, last)),
            _plain(lambda _, window: window.map(_plain(lambda _, example: example)).padded_batch(size + 1)),
            window_size_func=_plain(lambda step: tf.cast(step == last, tf.int64) + size),
        )
        is_tuple = isinstance(batches.element_spec, tuple)
        return batches.map(_plain(lambda *parts: padded_to_size(parts if is_tuple else parts[0], self._lengths)))

    def _checksum(self) -> int:
        """Of the first targets alone, since the inputs may be augmented at random."""
        source, count = self.source, min(self.count, _EXAMPLES_COMPARED)
        is_in_order = source.is_plain and not source.was_shuffled
        first = [source.gather(tf.range(count))] if is_in_order else source.in_its_order().take(count)
        targets = [tf.nest.flatten(example, expand_composites=True)[-1] for example in first]
        return zlib.crc32(b"".join(tf.io.serialize_tensor(target).numpy() for target in targets))


def _as_dataset(data: Any) -> tf.data.Dataset:
    if isinstance(data, tf.data.Dataset):
        return data
    parts = tuple(data) if isinstance(data, list) else data
    arrays = map_leaves(_as_rows, parts)
    if len(counts := {array.shape[0] for array in leaves(arrays)}) > 1:
        raise DistampError(f"distamp.shard needs arrays of one length, not of {sorted(counts)}")
    return tf.data.Dataset.from_tensor_slices(arrays)


def _as_rows(values: Any) -> Any:
    if tf.is_tensor(values):
        return values
    if isinstance(values, list) or getattr(values, "dtype", None) == np.dtype(object):
        rows = list(values)
        lengths = [len(row) for row in rows if np.ndim(row)]
        if len(set(lengths)) > 1:
            return tf.RaggedTensor.from_row_lengths(
                as_batch(np.concatenate([row for row in rows if len(row)])), lengths
            )
        if lengths and isinstance(rows[0], np.ndarray) and len(rows) <= _MOST_INPUTS:
            return tuple(map(tf.constant, rows))  # several inputs, as Keras takes them
        return tf.constant(as_batch(rows))
    return tf.constant(np.asarray(values))
