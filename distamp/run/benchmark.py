"""`train.py --benchmark`: times the real loop with its input, and writes nothing."""

import statistics
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import numpy as np

from distamp.batch import Batch
from distamp.run.usage import StepTime, describe_usage

if TYPE_CHECKING:
    from distamp.run.run import Run

WARM_UP_STEPS = 3
SECONDS = 10  # for each measurement, or as long as FEWEST_STEPS take
FEWEST_STEPS, MOST_STEPS = 5, 500

# Yields a batch to the user's loop, and returns how long that took over it.
TimedStep = Callable[[], Generator[Batch, None, StepTime]]


def benchmark(run: "Run", step: TimedStep, usage: Callable[[StepTime, int], dict[str, Any]]) -> Generator[Batch]:
    times = yield from _measure(run, step)
    seconds = [each.whole for each in times]
    mean = statistics.mean(seconds)
    timing = f"step time      {mean * 1000:.2f} ± {statistics.stdev(seconds) * 1000:.2f} ms over {len(times)} steps"
    if skipped := run.skipped_steps:
        timing += f"; {skipped} overflowed, warm-up included"
    lines = [
        str(run.plan).splitlines()[0],
        f"running in     {run.precision}" + (", with XLA" if any(each.xla for each in run.train_steps) else ""),
        *(run.precision_report.lines() if run.precision_report else []),
        timing,
        f"throughput     {run.plan.global_batch / mean:,.0f} examples/s",
        describe_usage(usage(StepTime(*np.sum(times, axis=0)), len(times))),
    ]
    if run.cluster.size > 1 and run.train_steps:
        for each in run.train_steps:
            each.stop_exchanging()
        times = yield from _measure(run, step)
        alone = statistics.mean(run.cluster.gather(statistics.mean(each.whole for each in times)))
        lines.append(
            f"scaling        {alone / mean:.0%} efficiency: with no exchange, a step takes {alone * 1000:.2f} ms"
        )
    if run.cluster.rank == 0:
        print("\n".join(lines) + "\n", end="", flush=True)


def _measure(run: "Run", step: TimedStep) -> Generator[Batch, None, list[StepTime]]:
    for _ in range(WARM_UP_STEPS):
        last = yield from step()
    slowest, times = max(run.cluster.gather(last.whole)), []
    for _ in range(min(max(int(SECONDS / slowest), FEWEST_STEPS), MOST_STEPS)):
        times.append((yield from step()))
    return times
