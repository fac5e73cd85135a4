"""Averages what a run logs over each log interval."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from distamp.cluster.collectives import Cluster
from distamp.errors import DistampError
from distamp.run.progress import Progress
from distamp.step.logs import Logs, add_up

STANDARD_LOGS = ("step", "epoch", "loss", "lr", "loss_scale", "skipped_steps", "examples_per_second")
_MOST_UNREAD = 256


class Logbook:
    """It reads from the device only at a log line, at a save, and after many updates without either."""

    def __init__(self, cluster: Cluster, progress: Progress) -> None:
        self._cluster, self._progress = cluster, progress
        self._unread: list[tuple[str, Mapping[str, Any]]] = []
        self._own_sums: dict[str, list[float]] = {}  # of values that are this rank's alone

    def add(self, values: Mapping[str, Any], prefix: str = "") -> None:
        if len(self._unread) == _MOST_UNREAD:
            self.read()
        self._unread.append((prefix, values))

    def read(self) -> None:
        unread, self._unread = self._unread, []
        for prefix, values in unread:
            if not isinstance(values, Logs):
                add_up(self._own_sums, {name: (_number(name, value), 1) for name, value in values.items()})
            elif values.was_applied:
                add_up(self._progress.log_sums, {prefix + name: sums for name, sums in values.sums.items()})

    def gather(self) -> None:
        """Call it on all ranks. Afterwards the progress holds all that has been logged."""
        self.read()
        for sums in self._cluster.gather(self._own_sums):
            add_up(self._progress.log_sums, sums)
        self._own_sums = {}

    def take_means(self) -> dict[str, float]:
        self.gather()
        sums, self._progress.log_sums = self._progress.log_sums, {}
        if taken := sums.keys() & {*STANDARD_LOGS, "eval"} - {"loss"}:
            raise DistampError(f"each log line has a {min(taken)} of its own; log yours under another name")
        return {"loss": math.nan} | {
            name: total / count if count else math.nan for name, (total, count) in sums.items()
        }


def _number(name: str, value: Any) -> float:
    if np.size(value) != 1:
        raise DistampError(f"run.log takes single numbers, but {name} has shape {np.shape(value)}")
    return float(np.asarray(value).item())
