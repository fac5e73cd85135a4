"""The numbers that a loss logs. They travel with the gradients, and stay on the device until somebody reads them."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from distamp.batch import Batch
from distamp.errors import DistampError
from distamp.step.means import Weighted, batch_weights

HOLDS_NAN = "holds NaN or inf, which has cost an update; remove it, or fill in the value"


class Layout(NamedTuple):
    """What the tallies of an update stand for."""

    names: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    has_indices: bool = False


def tallies_of(logged: Mapping[str, Any], examples: tf.Tensor | int) -> list[tf.Tensor]:
    """A total and a count for each name. A scalar counts for the examples of its micro-batch."""
    tallies = []
    for name, value in logged.items():
        if not isinstance(value, Weighted):
            value = tf.convert_to_tensor(value)
            if value.shape.rank == 0:
                count = tf.cast(examples, tf.float32)
                tallies += [tf.cast(value, tf.float32) * count, count]
                continue
            is_square = value.shape.rank == 2 and value.shape[0] == value.shape[1] != 1
            if is_square or (isinstance(examples, int) and value.shape[0] != examples):
                raise DistampError(
                    f"the loss logs {name} with shape {value.shape}; log a scalar, or a number for each example"
                )
            value = Weighted(value, batch_weights())
        tallies += value.sums()
    return tallies


def first_bad_example(batch: Any) -> tf.Tensor | None:
    """One more than the index, or else the row, of an example with NaN or inf; 0 for none. None if it has no floats."""
    parts = tf.nest.flatten(batch[:3] if isinstance(batch, Batch) else batch)
    floats = [part for part in parts if isinstance(part, tf.Tensor) and part.dtype.is_floating and part.shape.rank]
    floats = [part for part in floats if part.shape[0] == floats[0].shape[0]]
    if not floats:
        return None
    sums = [tf.cast(tf.reduce_sum(part, list(range(1, part.shape.rank))), tf.float32) for part in floats]
    has_indices = isinstance(batch, Batch) and batch.indices is not None
    numbers = batch.indices if has_indices else tf.range(tf.shape(sums[0], tf.int64)[0])
    return tf.reduce_max(tf.where(tf.math.is_finite(tf.add_n(sums)), tf.zeros_like(numbers), numbers + 1))


class Logs(Mapping[str, float]):
    """The means of one update over all ranks, by name, with "loss" first. Reading one waits for the device."""

    def __init__(self, step: Any, layout: Layout | None = None, summary: tf.Tensor | None = None) -> None:
        self.step, self._layout, self._summary = step, layout or Layout(), summary

    @property
    def is_update(self) -> bool:
        """False for a micro-batch that does not complete one."""
        return self._summary is not None

    @property
    def was_applied(self) -> bool:
        return self.is_update and bool(self._values[0])

    @property
    def learning_rate(self) -> float:
        return self._values[1]

    @functools.cached_property
    def sums(self) -> dict[str, tuple[float, float]]:
        """Each name's total and count."""
        if not self.is_update:
            return {}
        weight, loss, *rest = self._values[2:]
        named = {name: (rest[2 * i], rest[2 * i + 1]) for i, name in enumerate(self._layout.names)}
        return {"loss": (loss / weight, 1.0), **named}

    @property
    def faults(self) -> list[str]:
        flags = self._values[4 + 2 * len(self._layout.names) :]
        return [message for message, flag in zip(self._layout.faults, flags, strict=False) if flag]

    def bad_example(self, accumulate: int) -> str | None:
        """Names an example of the batch that holds NaN or inf."""
        places = self._values[4 + 2 * len(self._layout.names) + len(self._layout.faults) :]
        if not any(places):
            return None
        place = int(np.flatnonzero(places)[0])
        if self._layout.has_indices:
            return f"example {int(places[place]) - 1} of the training set"
        return f"row {int(places[place]) - 1} of a batch of rank {place // accumulate}"

    @functools.cached_property
    def _values(self) -> list[float]:
        assert self._summary is not None
        return list(self._summary.numpy().tolist())

    def __getitem__(self, name: str) -> float:
        total, count = self.sums[name] if self.is_update else (0, 0)
        return total / count if count else math.nan

    def __iter__(self) -> Iterator[str]:
        return iter(self.sums)

    def __len__(self) -> int:
        return len(self.sums)

    def __bool__(self) -> bool:
        return self.is_update


def add_up(sums: dict[str, list[float]], more: Mapping[str, Sequence[float]]) -> None:
    for name, (total, count) in more.items():
        before = sums.get(name, [0.0, 0.0])
        sums[name] = [before[0] + total, before[1] + count]
