"""When the loop's periodic work is due, and how fast the ranks go."""

import operator
import socket
import statistics
import time

import tensorflow as tf

from distamp.cluster.collectives import Cluster
from distamp.config.durations import Duration
from distamp.run.progress import Progress
from distamp.run.usage import StepTime

SLOW_RANK_FACTOR = 1.5
_FEWEST_STEPS = 10  # to call a rank steadily slow
_SMALLEST_LAG = 0.005  # seconds; less is the scheduler's noise


class Periodic:
    """An interval of steps or epochs falls due on all ranks by itself. One of time needs a flag."""

    def __init__(self, every: Duration, examples_per_epoch: int) -> None:
        self._every = every
        self._seconds = every.seconds
        self._since = time.monotonic()
        if self._seconds is None:
            self._period = every.examples(step=1, epoch=examples_per_epoch).as_integer_ratio()

    def time_is_up(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds

    def period_has_ended(self, progress: Progress, global_batch: int) -> bool:
        """Whether the step just made has crossed a multiple of the interval."""
        if self._seconds is not None:
            return False
        length, parts = self._period
        now, stride = (progress.step, 1) if self._every.unit == "steps" else (progress.examples, global_batch)
        return now * parts // length > (now - stride) * parts // length

    def restart(self) -> None:
        self._since = time.monotonic()


class Tally:
    def __init__(self) -> None:
        self.steps, self.time = 0, StepTime(0.0, 0.0, 0.0)

    def add(self, spent: StepTime) -> None:
        self.steps += 1
        self.time = StepTime(*map(operator.add, self.time, spent, strict=True))


class Pace:
    """Times the training steps with their input. A start's first step compiles, and is left out."""

    def __init__(self, cluster: Cluster, progress: Progress, global_batch: int) -> None:
        self._cluster, self._progress, self._global_batch = cluster, progress, global_batch
        self._first_step_rate = 0.0
        self._mark = (progress.timed_examples, progress.timed_seconds)
        self._busy_seconds: list[float] = []
        self._named: set[int] = set()
        self.overall, self._recent = Tally(), Tally()  # of this start

    def add_step(self, spent: StepTime) -> None:
        if not self._first_step_rate:
            self._first_step_rate = self._global_batch / spent.whole
            return
        self._progress.timed_examples += self._global_batch
        self._progress.timed_seconds += spent.whole
        self._busy_seconds.append(spent.whole - spent.exchange)
        self.overall.add(spent)
        self._recent.add(spent)

    def wait_for_device(self) -> None:
        """The host runs ahead of a GPU. Call it before a log or a save, so that the wait counts for the steps."""
        if self._cluster.on_gpu and self.overall.steps:
            started = time.perf_counter()
            tf.test.experimental.sync_devices()
            waited = time.perf_counter() - started
            self._progress.timed_seconds += waited
            for tally in (self.overall, self._recent):
                tally.time = tally.time._replace(whole=tally.time.whole + waited)

    def take_recent(self) -> Tally:
        """The steps since the last call."""
        recent, self._recent = self._recent, Tally()
        return recent

    def examples_per_second(self, since: tuple[int, float] = (0, 0.0)) -> float:
        examples, seconds = self._progress.timed_examples - since[0], self._progress.timed_seconds - since[1]
        return examples / seconds if examples else self._first_step_rate

    def recent_examples_per_second(self) -> float:
        """Since the last call."""
        mark, self._mark = self._mark, (self._progress.timed_examples, self._progress.timed_seconds)
        return self.examples_per_second(mark)

    def name_slow_ranks(self) -> None:
        """Call it on all ranks. Each slow one is named once."""
        if len(self._busy_seconds) < _FEWEST_STEPS:
            return
        hosts, times = zip(
            *self._cluster.gather([socket.gethostname(), statistics.median(self._busy_seconds)]), strict=True
        )
        self._busy_seconds.clear()
        usual = statistics.median_low(times)
        for rank, seconds in enumerate(times):
            is_slow = seconds > max(usual * SLOW_RANK_FACTOR, usual + _SMALLEST_LAG)
            if is_slow and rank not in self._named and self._cluster.rank == 0:
                self._named.add(rank)
                print(
                    f"warning: rank {rank} on {hosts[rank]} is slow, and all wait for it: "
                    f"{seconds * 1000:.0f} ms a step, against the usual {usual * 1000:.0f}",
                    flush=True,
                )
