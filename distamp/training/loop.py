"""The loop owns time: it takes steps, and logs, evaluates and compares replicas when those are due."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from distamp.cluster import replicas
from distamp.cluster.votes import Votes
from distamp.config.durations import Duration, parse_duration
from distamp.errors import DistampError
from distamp.training.evaluation import Evaluation
from distamp.training.run import EVENTS, Run
from distamp.training.step import TrainStep
from distamp.training.timing import Periodic, Throughput

TOPICS = ("log", "check", "eval")
# Whatever the other intervals are, NaN and unequal replicas are noticed within this.
CHECK_EVERY = parse_duration("1 minute", ("minutes",))


class Loop:
    def __init__(
        self,
        run: Run,
        step: TrainStep,
        votes: Votes,
        evaluate: Evaluation,
        hooks: Sequence[object],
        every: Mapping[str, Duration],
    ) -> None:
        self._run, self._step, self._votes, self._evaluate = run, step, votes, evaluate
        self._listeners = {event: [getattr(h, event) for h in hooks if hasattr(h, event)] for event in EVENTS}
        intervals = {"check": CHECK_EVERY, **every}
        self._periodic = {topic: Periodic(interval, run) for topic, interval in intervals.items()}
        self._throughput = Throughput()
        self._applied_at_last_log = 0

    def train(self, batches: Iterable[Any]) -> dict[str, Any]:
        """Runs to the end of the plan, and returns the summary."""
        run, stream = self._run, iter(batches)
        self._tell("on_start")
        while run.step < run.plan.steps:
            started = time.perf_counter()
            self._votes.cast(topic for topic, periodic in self._periodic.items() if periodic.time_is_up())
            self._tell("before_step")
            while not self._step(next(stream)):
                pass
            run.step += 1
            run.examples += run.plan.global_batch
            self._tell("after_step")
            self._throughput.add_step(time.perf_counter() - started)

            due = {
                t for t, periodic in self._periodic.items() if t in self._step.carried or periodic.period_has_ended()
            }
            if run.step == run.plan.steps:
                due = set(TOPICS)
            if "log" in due:
                self._log()
            if due & {"check", "eval"}:
                self._check()
            if "eval" in due:
                scores = self._evaluate()
                self._tell("on_eval", {"step": run.step, "eval": scores})
            for topic in due:
                self._periodic[topic].restart()
        return self._finish(scores)

    def _log(self) -> None:
        run, optimizer = self._run, self._run.optimizer
        skipped = int(optimizer.skipped_steps.numpy())
        applied = run.step - skipped - self._applied_at_last_log
        self._applied_at_last_log += applied
        loss = float(self._step.loss_sum.numpy()) / applied if applied else math.nan
        self._step.loss_sum.assign(0.0)
        record = {
            "step": run.step,
            "epoch": run.epoch,
            "loss": loss,
            "lr": self._step.last_learning_rate,
            "loss_scale": float(optimizer.loss_scale.numpy()),
            "skipped_steps": skipped,
            "examples_per_second": self._throughput.since_last_asked(run.plan.global_batch),
        }
        self._tell("on_log", record)
        optimizer.require_progress()

    def _check(self) -> None:
        run = self._run
        replicas.require_equal(run.cluster, [*run.model.weights, *run.optimizer.variables], run.step)
        run.optimizer.require_progress()

    def _finish(self, scores: dict[str, float]) -> dict[str, Any]:
        run = self._run
        if run.optimizer.skipped_steps.numpy() == run.step:
            raise DistampError(
                f"the loss or its gradients were NaN or inf in all {run.step} steps, so nothing was learned; "
                "look for NaN in the data, or lower the loss scale"
            )
        summary = {
            "world_size": run.cluster.size,
            "global_batch": run.plan.global_batch,
            "learning_rate": run.plan.learning_rate,
            "steps": run.step,
            "examples_per_second": self._throughput.overall(run.plan.global_batch),
            "eval": scores,
        }
        self._tell("on_end", summary)
        return summary

    def _tell(self, event: str, *record: dict[str, Any]) -> None:
        for listener in self._listeners[event]:
            listener(self._run, *record)
