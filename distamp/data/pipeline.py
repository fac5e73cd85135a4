"""tf.data pipelines that read one rank's share of a source, and end on its device."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from distamp.cluster.collectives import HOST
from distamp.data.augment import DRAWS
from distamp.data.sampler import Sampler, Share
from distamp.data.source import Array, Source

BLOCK_BYTES = 2**21  # small batches are read many at a time, since each read takes Python's lock
PREFETCH = 2


def training_batches(
    source: Source, share: Share, *, seed: int, batches: int, device: str, start: int = 0
) -> tf.data.Dataset:
    """Micro-batches of inputs, targets and augmentation draws, from position `start` of the stream."""
    sampler = Sampler(len(source), seed)

    def choose(positions: Array) -> tuple[Array, Array]:
        return sampler.indices(start + positions), sampler.uniform(start + positions, DRAWS)

    return _pipeline(source, share, batches, choose, device)


def evaluation_batches(source: Source, share: Share, *, device: str) -> tf.data.Dataset:
    """Batches of inputs, targets and a mask that is false for the padding after the last example."""
    examples = len(source)
    batches = math.ceil(examples / (share.ranks * share.batch_size))
    return _pipeline(source, share, batches, lambda at: (np.minimum(at, examples - 1), at < examples), device)


def prefetched(batches: tf.data.Dataset, device: str) -> tf.data.Dataset:
    """The last stage of a pipeline. Any stage after it would bring the batches back to the host."""
    options = tf.data.Options()
    # The autotuner takes every core for its own rank's, and can hold up the end of an epoch for seconds.
    options.autotune.enabled = bool(batches.options().autotune.enabled)
    batches = batches.with_options(options)
    if device == HOST:
        return batches.prefetch(PREFETCH)
    return batches.apply(tf.data.experimental.prefetch_to_device(device, PREFETCH))


def _pipeline(
    source: Source, share: Share, batches: int, choose: Callable[[Array], tuple[Array, Array]], device: str
) -> tf.data.Dataset:
    def read(first: int, count: int) -> list[Array]:
        indices, extra = choose(share.positions(first, count))
        arrays = source.read(indices.ravel())
        return [*(array.reshape(indices.shape + array.shape[1:]) for array in arrays), extra]

    specimen = [array[0] for array in read(0, 1)]
    block = max(BLOCK_BYTES // sum(array.nbytes for array in specimen), 1)

    def read_block(first: tf.Tensor) -> tuple[tf.Tensor, ...]:
        tensors = tf.numpy_function(
            lambda first: read(first, min(block, batches - first)), [first], [a.dtype for a in specimen]
        )
        return tuple(tf.ensure_shape(t, (None, *a.shape)) for t, a in zip(tensors, specimen, strict=True))

    with tf.device(HOST):
        blocks = tf.data.Dataset.range(0, batches, block).map(tf.autograph.experimental.do_not_convert(read_block))
        on_host = blocks.prefetch(1).unbatch()
    return prefetched(on_host, device)
