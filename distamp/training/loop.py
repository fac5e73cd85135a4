"""The loop owns time: it takes steps, and logs, checks, evaluates, saves and stops when those are due."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from distamp.cluster import launcher, replicas
from distamp.cluster.job import Job, WorkersChanged
from distamp.config.durations import Duration, parse_duration
from distamp.errors import DistampError
from distamp.precision.modes import Precision
from distamp.run_directory import CHECKPOINTS
from distamp.training import checkpoint_files, state
from distamp.training.evaluation import Evaluation
from distamp.training.run import EVENTS, Run
from distamp.training.step import TrainStep
from distamp.training.timed_step import TimedStep
from distamp.training.timing import Pace, Periodic, Tally

DUTIES = ("log", "check", "eval", "checkpoint")
TOPICS = (*DUTIES, "stop", "resize", "long_step")
# Whatever the other intervals are, NaN, unequal replicas and slow ranks are noticed within this.
CHECK_EVERY = parse_duration("1 minute", ("minutes",))
LONG_STEP_SECONDS = 0.25


class Loop:
    def __init__(
        self,
        job: Job,
        run: Run,
        step: TrainStep,
        evaluate: Evaluation,
        hooks: Sequence[object],
        *,
        precision: Precision,
        every: Mapping[str, Duration],
        keep: int,
    ) -> None:
        self._job, self._run, self._step = job, run, step
        self._evaluate, self._hooks, self._keep = evaluate, hooks, keep
        self._listeners = {event: [getattr(hook, event) for hook in hooks if hasattr(hook, event)] for event in EVENTS}
        self._periodic = {duty: Periodic(length, run) for duty, length in {"check": CHECK_EVERY, **every}.items()}
        self._timed, self._pace = TimedStep(job, step, precision), Pace(run)
        self._asked: set[str] = set()  # by any rank, at the last vote
        self._last_step_seconds = 0.0
        self._checked_step = -1

    def train(self, batches: Iterable[Any]) -> None:
        """Runs to the end of the plan, or until it is asked to stop."""
        run, stream = self._run, iter(batches)
        try:
            self._tell("on_start")
            self._do_duties()  # those that a stop has put off
            while run.step < run.plan.steps and "stop" not in self._asked:
                if "resize" in self._asked:
                    raise WorkersChanged
                self._take_step(stream)
                self._do_duties()
            if run.step < run.plan.steps or run.progress.due:
                self._stop()
            else:
                self._finish()
        except Exception:
            if launcher.is_elastic():  # every rank keeps the state, since any may be the next rank 0
                self._step.abandon_update()
                self._job.memory["snapshot"] = state.capture(run, self._step, self._hooks)
            raise
        finally:
            self._tell("on_exit")

    def _take_step(self, stream: Iterator[Any]) -> None:
        run, started = self._run, time.perf_counter()
        self._tell("before_step")
        spent = self._timed(stream, self._wishes)
        run.report = self._timed.report
        run.progress.step += 1
        run.progress.examples += run.plan.global_batch
        self._asked = set(self._step.carried)
        is_last = run.step == run.plan.steps
        run.progress.due = [d for d in DUTIES if is_last or d in self._asked or self._periodic[d].period_has_ended()]
        self._tell("after_step")
        self._last_step_seconds = time.perf_counter() - started
        self._pace.add_step(spent._replace(whole=self._last_step_seconds))
        # The step's vote was cast at its start. After a long one, a second costs little and spares a stop a step.
        if "long_step" in self._asked:
            self._is_asked_to_stop()

    def _wishes(self) -> list[str]:
        wishes = {duty: periodic.time_is_up() for duty, periodic in self._periodic.items()}
        wishes["stop"] = self._job.interruptions.reason is not None
        wishes["resize"] = self._job.hosts_have_changed
        wishes["long_step"] = self._last_step_seconds > LONG_STEP_SECONDS
        return [topic for topic, is_wished in wishes.items() if is_wished]

    def _is_asked_to_stop(self) -> bool:
        self._job.watchdog.arrive()
        self._asked |= set(self._step.votes.hold(self._wishes()))
        return "stop" in self._asked

    def _do_duties(self) -> None:
        due = self._run.progress.due
        for duty, perform in zip(DUTIES, (self._log, self._check, self._score, self._save), strict=True):
            if duty in due or (duty == "checkpoint" and "stop" in self._asked):
                perform()
                self._periodic[duty].restart()

    def _done(self, duty: str) -> None:
        due = self._run.progress.due
        due[:] = [other for other in due if other != duty]

    def _log(self) -> None:
        run, optimizer = self._run, self._run.optimizer
        skipped = int(optimizer.skipped_steps.numpy())
        applied = run.step - skipped - run.progress.applied_at_last_log
        record = {
            "step": run.step,
            "epoch": run.epoch,
            "loss": float(self._step.loss_sum.numpy()) / applied if applied else math.nan,
            "lr": self._step.last_learning_rate,
            "loss_scale": float(optimizer.loss_scale.numpy()),
            "skipped_steps": skipped,
            "examples_per_second": self._pace.recent_examples_per_second(),
        }
        run.progress.applied_at_last_log += applied
        self._step.loss_sum.assign(0.0)
        run.usage = self._usage(self._pace.take_recent())
        self._done("log")
        self._tell("on_log", record)
        optimizer.require_progress()

    def _check(self) -> None:
        run = self._run
        self._done("check")
        if self._checked_step == run.step:
            return
        self._checked_step = run.step
        self._job.watchdog.arrive()
        replicas.require_equal(run.cluster, [*run.model.weights, *run.optimizer.variables], run.step)
        run.optimizer.require_progress()
        self._pace.name_slow_ranks()

    def _score(self) -> None:
        progress = self._run.progress
        self._check()
        scores = None if "stop" in self._asked else self._evaluate(interrupted=self._is_asked_to_stop)
        if scores is None:
            return  # it stays due, in the checkpoint too
        progress.scores = scores
        score = -scores["loss"] if "perplexity" in scores else scores.get("accuracy", -scores["loss"])
        if math.isfinite(score) and (progress.best_score is None or score > progress.best_score):
            progress.best_score, progress.best_examples = score, progress.examples
            progress.due.append("checkpoint")
        self._done("eval")
        self._tell("on_eval", {"step": progress.step, "eval": scores})

    def _save(self) -> None:
        run = self._run
        self._check()  # so that no checkpoint holds what a faulty rank has spoilt
        self._done("checkpoint")
        with self._job.watchdog.patiently():
            run.cluster.on_rank_0(
                lambda: checkpoint_files.write(
                    run.directory / CHECKPOINTS, state.capture(run, self._step, self._hooks), self._keep
                )
            )

    def _stop(self) -> None:
        reason = next(filter(None, self._run.cluster.gather(self._job.interruptions.reason)))
        self._tell("on_stop", {"step": self._run.step, "steps": self._run.plan.steps, "reason": reason})

    def _finish(self) -> None:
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
            "examples_per_second": self._pace.examples_per_second(),
            "eval": run.progress.scores,
            "half_precision_share": run.report and run.report.half_share,
            "usage": self._usage(self._pace.overall),
        }
        with self._job.watchdog.patiently():
            self._tell("on_end", summary)
            run.cluster.gather("rank 0 has written the results")

    def _usage(self, tally: Tally) -> dict[str, Any]:
        self._job.watchdog.arrive()
        return self._timed.usage(tally.time, tally.steps) if tally.steps else {}

    def _tell(self, event: str, *record: dict[str, Any]) -> None:
        for listener in self._listeners[event]:
            listener(self._run, *record)
