"""When the loop's periodic work is due, and how fast it goes."""

import time

from distamp.config.durations import Duration
from distamp.training.run import Run


class Periodic:
    """An interval of steps or epochs falls due on all ranks by itself. One of time needs a vote."""

    def __init__(self, every: Duration, run: Run) -> None:
        self._run = run
        self._seconds = every.seconds
        self._since = time.monotonic()
        if self._seconds is None:
            self._period = every.examples(step=run.plan.global_batch, epoch=run.plan.examples_per_epoch)

    def time_is_up(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds

    def period_has_ended(self) -> bool:
        """Whether the step just made has crossed a multiple of the interval."""
        if self._seconds is not None:
            return False
        return self._run.examples // self._period > (self._run.examples - self._run.plan.global_batch) // self._period

    def restart(self) -> None:
        self._since = time.monotonic()


class Throughput:
    """Examples a second, over the training steps and their input. The first step compiles, and is left out."""

    def __init__(self) -> None:
        self._steps = 0
        self._seconds = 0.0
        self._mark = (0, 0.0)
        self._first_step_seconds = 0.0

    def add_step(self, seconds: float) -> None:
        if self._first_step_seconds:
            self._steps += 1
            self._seconds += seconds
        else:
            self._first_step_seconds = seconds

    def overall(self, global_batch: int) -> float:
        return self._rate(global_batch, 0, 0.0)

    def since_last_asked(self, global_batch: int) -> float:
        mark, self._mark = self._mark, (self._steps, self._seconds)
        return self._rate(global_batch, *mark)

    def _rate(self, global_batch: int, steps: int, seconds: float) -> float:
        if self._steps == steps:
            return global_batch / self._first_step_seconds if self._first_step_seconds else 0.0
        return global_batch * (self._steps - steps) / (self._seconds - seconds)
