"""`train.py --benchmark`: times the real step with its input, and writes nothing."""

import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from distamp.cluster.job import Job
from distamp.precision.modes import Precision
from distamp.scaling import Plan
from distamp.training.step import TrainStep
from distamp.training.timed_step import TimedStep
from distamp.training.usage import StepTime, describe_usage

WARM_UP_STEPS = 3
SECONDS = 10  # for each measurement, or as long as FEWEST_STEPS take
FEWEST_STEPS, MOST_STEPS = 5, 500


def benchmark(job: Job, plan: Plan, step: TrainStep, precision: Precision, batches: Iterable[Any]) -> None:
    stream, timed = iter(batches), TimedStep(job, step, precision)
    times, skipped = _measure(job, timed, stream), int(step.optimizer.skipped_steps.numpy())
    seconds = [each.whole for each in times]
    mean = statistics.mean(seconds)
    lines = [
        str(plan).splitlines()[0],
        f"running in     {precision}" + ", with XLA" * step.xla,
        *(timed.report.lines() if timed.report else []),
        f"step time      {mean * 1000:.2f} ± {statistics.stdev(seconds) * 1000:.2f} ms over {len(times)} steps"
        + f"; {skipped} overflowed, warm-up included" * bool(skipped),
        f"throughput     {plan.global_batch / mean:,.0f} examples/s",
        describe_usage(timed.usage(StepTime(*np.sum(times, axis=0)), len(times))),
    ]
    if job.cluster.size > 1:
        step.stop_exchanging()
        job.watchdog.expect_compiling()
        alone = statistics.mean(job.cluster.gather(statistics.mean(t.whole for t in _measure(job, timed, stream))))
        lines.append(
            f"scaling        {alone / mean:.0%} efficiency: with no exchange, a step takes {alone * 1000:.2f} ms"
        )
    if job.cluster.rank == 0:
        print("\n".join(lines) + "\n", end="", flush=True)


def _measure(job: Job, timed: TimedStep, stream: Iterator[Any]) -> list[StepTime]:
    for _ in range(WARM_UP_STEPS):
        started = time.perf_counter()
        timed(stream)
    slowest = max(job.cluster.gather(time.perf_counter() - started))
    return [timed(stream) for _ in range(min(max(int(SECONDS / slowest), FEWEST_STEPS), MOST_STEPS))]
