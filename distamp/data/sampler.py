"""Which example a run sees when. Everything is a function of the seed and a position in one long stream.

Position p is example permutation(seed, p // n)[p % n]. Ranks take turns along the stream, so batches are
always full, every example counts once an epoch, and the rank count changes nothing but who reads what.
"""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from distamp.data.source import Array


@dataclass(frozen=True)
class Shard:
    """One rank's part of the stream."""

    rank: int
    ranks: int
    per_rank: int
    accumulate: int = 1

    @property
    def batch_size(self) -> int:
        return self.per_rank * self.accumulate

    def positions(self, first_batch: int, batches: int) -> Array:
        """A row for each of this rank's batches. The ranks take turns by the micro-batch."""
        micro_batches = np.arange(batches * self.accumulate, dtype=np.int64) + first_batch * self.accumulate
        turns = micro_batches * self.ranks + self.rank
        return (turns[:, np.newaxis] * self.per_rank + np.arange(self.per_rank)).reshape(batches, -1)

    def owns(self, position: Any) -> Any:
        return position // self.per_rank % self.ranks == self.rank


class Sampler:
    """With a `block` above 1, runs of that many neighbours stay together, and so are read without a seek."""

    def __init__(self, examples: int, seed: int, block: int = 1) -> None:
        self._examples, self.seed, self._block = examples, seed, min(block, examples)
        # Two, since readers that work ahead are in different epochs for a moment.
        self._permutation = functools.lru_cache(maxsize=2)(self._shuffle)
        self._shuffling = threading.Lock()

    def indices(self, positions: Array) -> Array:
        """The examples at `positions`, which ascend."""
        epochs, offsets = np.divmod(positions.ravel(), self._examples)
        distinct, starts = np.unique(epochs, return_index=True)
        parts = zip(distinct.tolist(), np.split(offsets, starts[1:]), strict=True)
        with self._shuffling:
            chosen = [self._permutation(epoch)[part] for epoch, part in parts]
        return np.concatenate(chosen, dtype=np.int64).reshape(positions.shape)

    def seeds(self, positions: Array) -> Array:
        """64 random bits for each position."""
        return _scramble(positions.astype(np.uint64) + _scramble(np.array([self.seed + 1], np.uint64)))

    def _shuffle(self, epoch: int) -> Array:
        random = np.random.RandomState([self.seed, epoch])  # NumPy promises never to change this class's streams
        dtype = np.min_scalar_type(self._examples + 2 * self._block)
        order = np.arange(0, self._examples, self._block, dtype=dtype)
        random.shuffle(order)
        if self._block == 1:
            return order
        order = (order[:, np.newaxis] + np.arange(self._block, dtype=dtype)).ravel()
        order = order[order < self._examples]
        # The blocks begin elsewhere in each epoch, so that an example's company changes.
        order += random.randint(self._block)
        return np.remainder(order, self._examples, out=order)


def uniform(seeds: Array, draws: int, first: int = 0) -> Array:
    """Numbers in [0, 1), `draws` of them for each seed, along a last axis."""
    bits = _scramble(seeds[..., np.newaxis] + np.arange(first, first + draws, dtype=np.uint64))
    return (bits >> np.uint64(40)).astype(np.float32) / 2**24


def _scramble(bits: Array) -> Array:
    """The output function of SplitMix64 (Steele et al. 2014)."""
    bits = bits * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
