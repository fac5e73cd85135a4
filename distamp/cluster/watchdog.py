"""Ends a job that has stopped making progress, and says which rank is to blame."""

import contextlib
import faulthandler
import math
import os
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple, Self

import psutil

from distamp.cluster import launcher
from distamp.cluster.collectives import Cluster
from distamp.cluster.failure import abort

PATIENCE = 3600  # seconds, at least, for work that cannot report progress: compiling, saving, loading
_YIELD_SECONDS = 3  # a rank that knows less than another lets that one report first
_REPORT_SECONDS = 30  # for a rank that has failed to give its own, better, reason
_RECOVERY_SECONDS = 120  # Gloo may take its own timeout to notice that a worker is gone
_WORKING, _PATIENT, _LOADING, _DONE, _FAILED = range(5)
_PATIENCE_OF = {_PATIENT: PATIENCE, _LOADING: math.inf}  # indexing a data set may take any time
_running: list[Watchdog] = []


class _Status(NamedTuple):
    arrivals: int
    state: int


def arrive() -> None:
    """Call it on every rank just before each wait for the others."""
    for watchdog in _running:
        watchdog.arrivals += 1


@contextlib.contextmanager
def patiently() -> Iterator[None]:
    """For work that cannot report progress. One rank may do it alone, as when its batch has a new shape."""
    states = [(watchdog, watchdog.state) for watchdog in _running]
    for watchdog, state in states:
        watchdog.state = max(state, _PATIENT)
    try:
        yield
    finally:
        for watchdog, state in states:
            watchdog.state = state


class Watchdog:
    """One thread trades heartbeats with all ranks, and another judges them.

    A frozen rank stops the heartbeats. A stuck one keeps them up, but falls behind in `arrivals`.
    """

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self._cluster = cluster
        self._timeout = timeout
        self._interval = min(timeout / 20, 1.0)
        self._hosts, self._pids = zip(*cluster.gather([socket.gethostname(), os.getpid()]), strict=True)
        self.arrivals = 0
        self.state = _LOADING
        self._statuses = [_Status(0, _LOADING)] * cluster.size
        self._beats = 0
        self._leaving, self._left = threading.Event(), threading.Event()
        self._heart = threading.Thread(target=self._beat, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        _running.append(self)
        self._heart.start()
        threading.Thread(target=self._judge, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _running.remove(self)
        self.state = _DONE if kind is None else _FAILED
        self._leaving.set()
        self._heart.join(None if kind is None else _YIELD_SECONDS)
        self._left.set()
        if kind is not None:  # Gloo gives up on a frozen rank by itself, without naming it
            self._end_frozen_neighbours()

    def expect_progress(self) -> None:
        """Ends the patience that it starts with, for loading and building."""
        self.state = _WORKING

    def allow_slow_work(self) -> None:
        self.state = _PATIENT

    def _beat(self) -> None:
        while True:
            try:
                statuses = self._cluster.heartbeat([self.arrivals, self.state])
            except Exception:  # a rank is gone, which the main thread learns in the same way
                return
            self._statuses = [_Status(*status) for status in statuses]
            self._beats += 1
            states = {status.state for status in self._statuses}
            if _FAILED in states or states == {_DONE}:
                return
            self._leaving.wait(self._interval)

    def _judge(self) -> None:
        beats, statuses = self._beats, self._statuses
        silence = standstill = 0.0
        # Time is counted in ticks, so that a job which is suspended as a whole does not age.
        while not self._left.wait(self._interval):
            silence = silence + self._interval if beats == self._beats else 0.0
            standstill = standstill + self._interval if statuses == self._statuses else 0.0
            beats, statuses = self._beats, self._statuses
            states = {status.state for status in statuses}
            if _FAILED in states and silence < _REPORT_SECONDS:
                continue
            patience = max(self._timeout, *(_PATIENCE_OF.get(state, 0) for state in states))
            if silence >= self._timeout:
                self._report_frozen()
            elif standstill >= patience and silence < self._timeout / 2:
                self._report_stuck(statuses)

    def _report_frozen(self) -> None:
        is_named = self._end_frozen_neighbours()
        cause = "a rank has stopped answering" + ("" if is_named else ", or the network is down")
        self._give_up(cause, at_once=is_named and not launcher.is_elastic())

    def _end_frozen_neighbours(self) -> bool:
        """Names and kills the frozen ranks of this host, which would outlive a launcher's TERM."""
        found = False
        for rank, (host, pid) in enumerate(zip(self._hosts, self._pids, strict=True)):
            with contextlib.suppress(psutil.Error):
                if host == socket.gethostname() and (process := psutil.Process(pid)).status() == "stopped":
                    print(f"error: rank {rank} on {host} is frozen (process {pid})", file=sys.stderr, flush=True)
                    process.kill()
                    found = True
        return found

    def _report_stuck(self, statuses: list[_Status]) -> None:
        fewest = min(status.arrivals for status in statuses if status.state != _DONE)
        behind = [rank for rank, status in enumerate(statuses) if status.arrivals == fewest and status.state != _DONE]
        if 1 < len(behind) == len(statuses):
            self._give_up("all ranks are stuck at the same point", at_once=True)
        else:
            names = ", ".join(f"rank {rank} on {self._hosts[rank]}" for rank in behind[:8])
            self._give_up(f"{names} is stuck", at_once=self._cluster.rank in behind)

    def _give_up(self, cause: str, *, at_once: bool) -> None:
        if not at_once and self._left.wait(_RECOVERY_SECONDS if launcher.is_elastic() else _YIELD_SECONDS):
            return  # the culprit has gone, and an elastic job goes on without it
        print(
            f"error: no progress for {self._timeout:g} seconds (cluster.timeout): {cause}. "
            f"The stacks of rank {self._cluster.rank}:",
            file=sys.stderr,
            flush=True,
        )
        faulthandler.dump_traceback()
        abort()
