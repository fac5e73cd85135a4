"""Why this rank would like the run to stop: a signal, or the end of its time."""

import math
import signal
import time
from types import FrameType
from typing import Any

import psutil

from distamp.config.durations import Duration

_INSIST_AFTER = 3  # seconds; launchers repeat a signal at once, and only a person does so later


class Interruptions:
    def __init__(self, time_limit: Duration | None) -> None:
        age = time.time() - psutil.Process().create_time()
        self._deadline = time.monotonic() - age + ((time_limit and time_limit.seconds) or math.inf)
        self._signal: tuple[str, float] | None = None
        self._handlers: dict[signal.Signals, Any] = {}
        self.catch(signal.SIGUSR1)  # a scheduler's warning may come at any time, and would otherwise kill

    def catch(self, *signals: signal.Signals) -> None:
        for number in signals:
            self._handlers.setdefault(number, signal.signal(number, self._note))

    def release(self) -> None:
        """Gives the signals back to whoever had them."""
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @property
    def reason(self) -> str | None:
        if self._signal:
            return self._signal[0]
        return "cluster.time_limit" if time.monotonic() >= self._deadline else None

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None:
            self._signal = (signal.Signals(number).name, time.monotonic())
        elif number == signal.SIGINT and time.monotonic() - self._signal[1] > _INSIST_AFTER:
            raise KeyboardInterrupt
