"""tf.data pipelines that read one rank's share of a source, and end on its device."""

import atexit
import collections
import functools
import inspect
import math
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distamp.batch import Batch
from distamp.cluster.devices import HOST
from distamp.config.schema import Augment
from distamp.data.augment import DRAWS
from distamp.data.decoding import Decoder
from distamp.data.padding import padded_to_size, varies, with_padding_weights
from distamp.data.sampler import Sampler, Shard, uniform
from distamp.data.source import Array, DataSet, EncodedImages, Spec, read_checked, specs_of
from distamp.data.user_pipeline import UserPipeline, shuffled
from distamp.errors import DistampError
from distamp.internals.iterators import elements
from distamp.structure import map_leaves

BLOCK_BYTES = 2**21  # small batches are read many at a time, since each read takes Python's lock
BLOCK_EXAMPLES = 64
PREFETCH = 2
_plain = tf.autograph.experimental.do_not_convert

_streams: weakref.WeakSet[Generator[Any]] = weakref.WeakSet()


@atexit.register
def _end_readers() -> None:
    """A moment later Python would kill their threads, and TensorFlow would then wait for those for ever."""
    for stream in list(_streams):
        stream.close()


class Feed:
    """One rank's batches of a data set. `threads` are the cores that it may decode examples on."""

    def __init__(self, data: DataSet, augment: Augment, shard: Shard, device: str, threads: int = 1) -> None:
        self.data, self.augment, self.shard, self.device, self.threads = data, augment, shard, device, threads

    def training(self, *, seed: int, batches: int, start: int = 0) -> Batches:
        """Batches with augmentation draws, from position `start` of the stream."""
        sampler = Sampler(len(self.data.train), seed, self.data.shuffle_block)
        return Batches(self, self.data.train, batches, sampler, start)

    def evaluation(self, source: Any = None) -> Batches:
        """Pairs of a batch and a mask that is false for the repeats after the last example."""
        source = self.data.test if source is None else source
        return Batches(self, source, math.ceil(len(source) / (self.shard.ranks * self.shard.batch_size)))


class Batches:
    """A pipeline whose errors come out as they were raised, and not wrapped in TensorFlow's.

    Its stages pass on an example's arrays, its index, and a third part: its draws, or in evaluation whether it is real.
    """

    def __init__(self, feed: Feed, source: Any, batches: int, sampler: Sampler | None = None, start: int = 0) -> None:
        self._feed, self._source, self._batches, self._sampler, self._start = feed, source, batches, sampler, start
        self._specs = feed.data.specs if source is feed.data.train else _own_specs(source, feed.data)
        self._is_padded = varies(self._specs)
        is_encoded = isinstance(source, EncodedImages)
        self._decoder = Decoder(source, feed.augment, training=sampler is not None) if is_encoded else None
        self._failure: Exception | None = None
        self._recently_read: collections.deque[Array] = collections.deque(maxlen=4 * feed.data.readers + 4 * PREFETCH)
        with tf.device(HOST):
            on_host = self._from_pipeline() if isinstance(source, UserPipeline) else self._from_reads()
            self._dataset = prefetched(on_host, feed.device)

    def __iter__(self) -> Iterator[Any]:
        _streams.add(stream := self._stream())
        return stream

    def _stream(self) -> Generator[Any]:
        try:
            for (inputs, targets, *rest), indices, third in elements(self._dataset):
                weights = rest[0] if rest else None
                yield (
                    Batch(inputs, targets, weights, indices, third)
                    if self._sampler
                    else (Batch(inputs, targets, weights, indices), third)
                )
        except tf.errors.OpError as error:
            traceback.clear_frames(error.__traceback__)  # they would keep the readers going
            if self._failure:
                raise self._failure from None
            if self._decoder:
                self._decoder.require_decodable(np.concatenate(self._recently_read))
            raise

    def _third_part(self, positions: Array) -> Array:
        return uniform(self._sampler.seeds(positions), DRAWS) if self._sampler else positions < len(self._source)

    def _from_pipeline(self) -> tf.data.Dataset:
        source, sampler, shard, count = self._source, self._sampler, self._feed.shard, len(self._source)
        records = source.records.apply(tf.data.experimental.assert_cardinality(count)).enumerate()
        positions = self._batches * shard.ranks * shard.batch_size
        if sampler:
            buffer, (epoch, offset) = source.shuffle_buffer(), divmod(self._start, count)
            source.skip_epochs(epoch)
            seeds = tf.data.Dataset.counter(sampler.seed * 100_003 + epoch + 1)
            stream = seeds.flat_map(_plain(lambda seed: shuffled(records, buffer, seed))).skip(offset)
        else:
            stream = records.concatenate(
                records.take(1).flat_map(_plain(lambda *one: tf.data.Dataset.from_tensors(one).repeat()))
            )
        mine = stream.take(positions).enumerate().filter(_plain(lambda position, _: shard.owns(position)))

        def example(position: tf.Tensor, numbered: tuple[tf.Tensor, Any]) -> tuple[Any, tf.Tensor, tf.Tensor]:
            position += self._start
            return source.example(numbered[1], sampler and sampler.seed, position), numbered[0], position

        def with_third_part(parts: Any, indices: tf.Tensor, positions: tf.Tensor) -> tuple[Any, tf.Tensor, tf.Tensor]:
            third = tf.numpy_function(self._third_part, [positions], tf.float32 if sampler else tf.bool)
            return parts, indices, tf.ensure_shape(third, [shard.batch_size, DRAWS][: 2 if sampler else 1])

        batches = self._batched(mine.map(_plain(example), self._feed.threads, deterministic=True))
        return self._on_threads_of_its_own(batches.map(_plain(with_third_part)))

    def _from_reads(self) -> tf.data.Dataset:
        feed, specimen = self._feed, self._read(0, 1)
        if self._decoder or self._is_padded:
            block = math.ceil(BLOCK_EXAMPLES / feed.shard.batch_size)
        else:
            block = max(BLOCK_BYTES // sum(array.nbytes for array in tf.nest.flatten(specimen)), 1)
        arrays = tf.nest.flatten(specimen)

        def read_block(first: tf.Tensor) -> Any:
            def read(first: int) -> list[Array]:
                return tf.nest.flatten(self._read(first, min(block, self._batches - first)))

            tensors = self._in_python(read, [first], [tf.string if a.dtype == object else a.dtype for a in arrays])
            shapes = ([None] * a.ndim if self._is_padded else [None, *a.shape[1:]] for a in arrays)
            shaped = [tf.ensure_shape(*pair) for pair in zip(tensors, shapes, strict=True)]
            return tf.nest.pack_sequence_as(specimen, shaped)

        readers = feed.data.readers if feed.data.readers > 1 else None
        rows = tf.data.Dataset.range(0, self._batches, block).map(_plain(read_block), readers).prefetch(1).unbatch()
        if self._decoder:
            rows = self._batched(rows.map(_plain(self._decode), 8 * feed.threads))  # a queue, so that no core waits
        elif self._is_padded:
            rows = self._batched(rows.map(_plain(self._trim)))
        return self._on_threads_of_its_own(rows) if readers or self._decoder else rows

    def _batched(self, examples: tf.data.Dataset) -> tf.data.Dataset:
        size, lengths = self._feed.shard.batch_size, self._feed.data.lengths
        if not varies(examples.element_spec):
            return examples.batch(size, drop_remainder=True)
        weighted = examples.map(_plain(lambda parts, *rest: (with_padding_weights(parts), *rest)))
        return weighted.padded_batch(size, drop_remainder=True).map(_plain(lambda *all: padded_to_size(all, lengths)))

    def _on_threads_of_its_own(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """TensorFlow's own pool is sized for the step, and a waiting reader would block it."""
        options = tf.data.Options()
        options.threading.private_threadpool_size = self._feed.threads + self._feed.data.readers
        options.threading.max_intra_op_parallelism = 1
        return batches.with_options(options)

    def _read(self, first: int, count: int) -> Any:
        """Arrays with a row for each batch, or for each example if those are yet to be decoded or padded."""
        rows = self._feed.shard.positions(first, count) + self._start
        positions, sampler = rows.ravel(), self._sampler
        indices = sampler.indices(positions) if sampler else np.minimum(positions, len(self._source) - 1)
        seeds, third = sampler.seeds(positions) if sampler else positions.astype(np.uint64), self._third_part(positions)
        is_seeded = sampler and "seeds" in inspect.signature(self._source.read).parameters
        parts = read_checked(self._source, indices, **{"seeds": seeds} if is_seeded else {})
        if self._decoder:
            self._recently_read.append(indices)
            return parts[0], self._decoder.plan(parts[0], indices, seeds), indices, seeds, parts[1], third
        parts = map_leaves(functools.partial(_fitted, indices=indices), self._specs, parts)
        if self._is_padded:
            return (
                map_leaves(lambda _, pair: pair[0], self._specs, parts),
                map_leaves(lambda _, pair: pair[1], self._specs, parts),
                indices,
                third,
            )
        batches = (map_leaves(lambda _, pair: pair[0], self._specs, parts), indices, third)
        return map_leaves(lambda array: array.reshape(rows.shape + array.shape[1:]), batches)

    def _trim(self, parts: Any, shapes: Any, index: tf.Tensor, third: tf.Tensor) -> Any:
        def trimmed(spec: Spec, tensor: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.slice(tensor, 0 * shape, shape) if None in spec.shape else tensor, spec.shape)

        third = tf.ensure_shape(third, [DRAWS] if self._sampler else [])
        return map_leaves(trimmed, self._specs, parts, shapes), index, third

    def _decode(self, content: tf.Tensor, plan: tf.Tensor, index: tf.Tensor, seed: tf.Tensor, *rest: tf.Tensor) -> Any:
        assert self._decoder
        by_pillow = functools.partial(self._in_python, self._decoder.window_by_pillow, [content, index, seed], tf.uint8)
        return (self._decoder.decode(content, plan, by_pillow), rest[0]), index, rest[1]

    def _in_python(self, function: Callable[..., Any], arguments: Sequence[tf.Tensor], types: Any) -> Any:
        def noting_failure(*values: Array) -> Any:
            try:
                return function(*values)
            except Exception as error:
                self._failure = self._failure or error
                raise

        return tf.numpy_function(noting_failure, arguments, types)


def _own_specs(source: Any, data: DataSet) -> Any:
    """Where the training set's lengths vary, this source's may too, though its sample does not show it."""
    specs = specs_of(source)
    return (*data.specs[:2], *specs[2:]) if varies(data.specs) and source is data.test else specs


def _fitted(spec: Spec, leaf: Any, *, indices: Array) -> list[Array]:
    """The examples in one array, padded to the longest, and the shape of each."""
    shapes = [row.shape for row in leaf] if isinstance(leaf, list) else [leaf.shape[1:]]
    for index, shape in zip(indices.tolist(), shapes, strict=False):
        if len(shape) != len(spec.shape) or any(a not in (None, b) for a, b in zip(spec.shape, shape, strict=True)):
            raise DistampError(f"data.name: example {index} has shape {shape}, where others have {spec.shape}")
    sizes = np.broadcast_to(np.array(shapes, np.int32), (len(indices), len(spec.shape)))
    if not isinstance(leaf, list):
        return [leaf.astype(spec.dtype, copy=False) if leaf.size == 0 else leaf, sizes]
    padded = np.full((len(leaf), *sizes.max(axis=0)), b"" if spec.dtype == object else 0, spec.dtype)
    for row, example in zip(padded, leaf, strict=True):
        row[tuple(map(slice, example.shape))] = example
    return [padded, sizes]


def prefetched(batches: tf.data.Dataset, device: str) -> tf.data.Dataset:
    """The last stage of a pipeline. Any stage after it would bring the batches back to the host."""
    options = tf.data.Options()
    # The autotuner takes every core for its own rank's, and can hold up the end of an epoch for seconds.
    options.autotune.enabled = bool(batches.options().autotune.enabled)
    batches = batches.with_options(options)
    if device == HOST:
        return batches.prefetch(PREFETCH)
    return batches.apply(tf.data.experimental.prefetch_to_device(device, PREFETCH))
