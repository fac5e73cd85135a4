"""One update from a stream of micro-batches, as the loop and the benchmark take it."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorflow.python.eager.context import collect_graphs

from distamp.cluster.job import Job
from distamp.precision.modes import Precision
from distamp.precision.report import PrecisionReport
from distamp.training.step import TrainStep
from distamp.training.usage import StepTime, measure_usage


class TimedStep:
    """After its first update, it has read the graph into `report`."""

    def __init__(self, job: Job, step: TrainStep, precision: Precision) -> None:
        self._job, self._step, self._precision = job, step, precision
        self.report: PrecisionReport | None = None

    def __call__(self, stream: Iterator[Any], wishes: Callable[[], Iterable[str]] = list) -> StepTime:
        step, started, waited = self._step, time.perf_counter(), 0.0
        for micro_batch in range(step.optimizer.accumulate):
            asked = time.perf_counter()
            batch = next(stream)
            waited += time.perf_counter() - asked
            step.votes.cast(wishes())
            with self._job.watchdog.doing(f"micro-batch {micro_batch}"):
                step(batch) if self.report or step.eager else self._take_first(batch)
        return StepTime(time.perf_counter() - started, waited, step.exchange_seconds)

    def usage(self, total: StepTime, steps: int) -> dict[str, Any]:
        flops = self.report.flops * self._step.optimizer.accumulate * steps if self.report else 0
        return measure_usage(self._job.cluster, total, flops, is_half=self._precision.mode != "fp32")

    def _take_first(self, batch: Any) -> None:
        graphs: list[Any] = []
        if self._precision.method == "rewrite":  # its result exists only once the step runs
            with collect_graphs(optimized=True) as graphs:
                self._step(batch)
        else:
            self._step(batch)
        nodes = max((graph.node for graph in graphs), key=len, default=())
        self.report = PrecisionReport(self._precision, self._job.cluster, self._step.graph, nodes)
        self.report.require_half_precision()
