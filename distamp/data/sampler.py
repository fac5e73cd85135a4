"""Which example a run sees when. Everything is a function of the seed and a position in one long stream.

Position p is example permutation(seed, p // n)[p % n]. Ranks take turns along the stream, so batches are
always full, every example counts once an epoch, and the rank count changes nothing but who reads what.
"""

import functools
from dataclasses import dataclass

import numpy as np

from distamp.data.source import Array


@dataclass(frozen=True)
class Share:
    """One rank's part of the stream."""

    rank: int
    ranks: int
    batch_size: int

    def positions(self, first_batch: int, batches: int) -> Array:
        """A row for each of this rank's micro-batches."""
        turns = np.arange(first_batch, first_batch + batches, dtype=np.int64) * self.ranks + self.rank
        return turns[:, np.newaxis] * self.batch_size + np.arange(self.batch_size)


class Sampler:
    def __init__(self, examples: int, seed: int) -> None:
        self._examples = examples
        self._seed = seed
        # RandomState, since NumPy promises never to change its streams.
        self._permutation = functools.lru_cache(maxsize=1)(
            lambda epoch: np.random.RandomState([seed, epoch]).permutation(examples)
        )

    def indices(self, positions: Array) -> Array:
        """The examples at `positions`, which ascend."""
        epochs, offsets = np.divmod(positions.ravel(), self._examples)
        distinct, starts = np.unique(epochs, return_index=True)
        parts = zip(distinct.tolist(), np.split(offsets, starts[1:]), strict=True)
        return np.concatenate([self._permutation(epoch)[part] for epoch, part in parts]).reshape(positions.shape)

    def uniform(self, positions: Array, draws: int) -> Array:
        """`draws` numbers in [0, 1) for each position, along a last axis, for its augmentation."""
        keys = _scramble(positions.astype(np.uint64) + _scramble(np.array([self._seed + 1], np.uint64)))
        bits = _scramble(keys[..., np.newaxis] + np.arange(draws, dtype=np.uint64))
        return (bits >> np.uint64(40)).astype(np.float32) / 2**24


def _scramble(bits: Array) -> Array:
    """The output function of SplitMix64 (Steele et al. 2014)."""
    bits = bits * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
