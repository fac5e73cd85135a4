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

from distamp.cluster.collectives import HOST
from distamp.config.schema import Augment
from distamp.data.augment import DRAWS
from distamp.data.decoding import Decoder
from distamp.data.sampler import Sampler, Share, uniform
from distamp.data.source import Array, DataSet, EncodedImages, Source, as_batch
from distamp.errors import DistampError

BLOCK_BYTES = 2**21  # small batches are read many at a time, since each read takes Python's lock
BLOCK_IMAGES = 64
PREFETCH = 2
_plain = tf.autograph.experimental.do_not_convert

# From positions in a stream to the examples there, their seeds, and a third part for the batch.
Choose = Callable[[Array], tuple[Array, Array, Array]]

_streams: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


@atexit.register
def _end_readers() -> None:
    """A moment later Python would kill their threads, and TensorFlow would then wait for those for ever."""
    for stream in list(_streams):
        stream.close()


class Feed:
    """One rank's batches of a data set. `threads` are the cores that it may decode images on."""

    def __init__(self, data: DataSet, augment: Augment, share: Share, device: str, threads: int = 1) -> None:
        self.data, self.augment, self.share, self.device, self.threads = data, augment, share, device, threads

    def training(self, *, seed: int, batches: int, start: int = 0) -> "Batches":
        """Micro-batches of inputs, targets and augmentation draws, from position `start` of the stream."""
        sampler = Sampler(len(self.data.train), seed, self.data.shuffle_block)

        def choose(positions: Array) -> tuple[Array, Array, Array]:
            seeds = sampler.seeds(start + positions)
            return sampler.indices(start + positions), seeds, uniform(seeds, DRAWS)

        return Batches(self, self.data.train, batches, choose, training=True)

    def evaluation(self) -> "Batches":
        """Batches of inputs, targets and a mask that is false for the padding after the last example."""
        examples = len(self.data.test)
        batches = math.ceil(examples / (self.share.ranks * self.share.batch_size))

        def choose(positions: Array) -> tuple[Array, Array, Array]:
            return np.minimum(positions, examples - 1), positions.astype(np.uint64), positions < examples

        return Batches(self, self.data.test, batches, choose, training=False)


class Batches:
    """A pipeline whose errors come out as they were raised, and not wrapped in TensorFlow's."""

    def __init__(self, feed: Feed, source: Source, batches: int, choose: Choose, *, training: bool) -> None:
        self._feed, self._source, self._batches, self._choose = feed, source, batches, choose
        self._is_seeded = training and "seeds" in inspect.signature(source.read).parameters
        self._decoder = Decoder(source, feed.augment, training=training) if isinstance(source, EncodedImages) else None
        self._failure: Exception | None = None
        self._recently_read: collections.deque[Array] = collections.deque(maxlen=4 * feed.data.readers + 4 * PREFETCH)
        with tf.device(HOST):
            self._dataset = prefetched(self._on_host(), feed.device)

    def __iter__(self) -> Iterator[Any]:
        _streams.add(stream := self._stream())
        return stream

    def _stream(self) -> Generator[Any, None, None]:
        try:
            yield from self._dataset
        except tf.errors.OpError as error:
            traceback.clear_frames(error.__traceback__)  # they would keep the readers going
            if self._failure:
                raise self._failure from None
            if self._decoder:
                self._decoder.require_decodable(np.concatenate(self._recently_read))
            raise

    def _on_host(self) -> tf.data.Dataset:
        feed, specimen = self._feed, self._read(0, 1)
        if self._decoder:
            block = math.ceil(BLOCK_IMAGES / feed.share.batch_size)
        else:
            block = max(BLOCK_BYTES // sum(array.nbytes for array in specimen), 1)

        def read_block(first: tf.Tensor) -> tuple[tf.Tensor, ...]:
            types = [tf.string if array.dtype == object else array.dtype for array in specimen]
            tensors = self._in_python(
                lambda first: self._read(first, min(block, self._batches - first)), [first], types
            )
            return tuple(tf.ensure_shape(t, (None, *a.shape[1:])) for t, a in zip(tensors, specimen, strict=True))

        readers = feed.data.readers if feed.data.readers > 1 else None
        blocks = tf.data.Dataset.range(0, self._batches, block).map(_plain(read_block), readers)
        batches = blocks.prefetch(1).unbatch()
        if self._decoder:
            images = batches.map(_plain(self._decode), 8 * feed.threads)  # a queue, so that no core waits
            batches = images.batch(feed.share.batch_size, drop_remainder=True)
        if readers or self._decoder:  # TensorFlow's own pool is sized for the step, and a waiting reader would block it
            options = tf.data.Options()
            options.threading.private_threadpool_size = feed.threads + feed.data.readers
            options.threading.max_intra_op_parallelism = 1
            batches = batches.with_options(options)
        return batches

    def _read(self, first: int, count: int) -> list[Array]:
        """Arrays with a row for each batch, or for each image if those are yet to be decoded."""
        positions = self._feed.share.positions(first, count)
        indices, seeds, extra = self._choose(positions.ravel())
        inputs, targets = map(as_batch, self._source.read(indices, **{"seeds": seeds} if self._is_seeded else {}))
        if not len(inputs) == len(targets) == len(indices):
            raise DistampError(
                f"data.name: read gave {len(inputs)} inputs and {len(targets)} targets for {len(indices)}"
            )
        if self._decoder:
            self._recently_read.append(indices)
            return [inputs, self._decoder.plan(inputs, indices, seeds), indices, seeds, targets, extra]
        return [array.reshape(positions.shape + array.shape[1:]) for array in (inputs, targets, extra)]

    def _decode(self, content: tf.Tensor, plan: tf.Tensor, index: tf.Tensor, seed: tf.Tensor, *rest: tf.Tensor) -> Any:
        assert self._decoder
        by_pillow = functools.partial(self._in_python, self._decoder.window_by_pillow, [content, index, seed], tf.uint8)
        return self._decoder.decode(content, plan, by_pillow), *rest

    def _in_python(self, function: Callable[..., Any], arguments: Sequence[tf.Tensor], types: Any) -> Any:
        def noting_failure(*values: Array) -> Any:
            try:
                return function(*values)
            except Exception as error:
                self._failure = self._failure or error
                raise

        return tf.numpy_function(noting_failure, arguments, types)


def prefetched(batches: tf.data.Dataset, device: str) -> tf.data.Dataset:
    """The last stage of a pipeline. Any stage after it would bring the batches back to the host."""
    options = tf.data.Options()
    # The autotuner takes every core for its own rank's, and can hold up the end of an epoch for seconds.
    options.autotune.enabled = bool(batches.options().autotune.enabled)
    batches = batches.with_options(options)
    if device == HOST:
        return batches.prefetch(PREFETCH)
    return batches.apply(tf.data.experimental.prefetch_to_device(device, PREFETCH))
