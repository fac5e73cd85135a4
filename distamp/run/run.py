"""What train.py and the hooks see of a run."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from distamp.batch import Batch
from distamp.cluster import watchdog
from distamp.cluster.flags import Flags
from distamp.cluster.job import Job
from distamp.config import Command
from distamp.data.pipeline import Feed, Shard
from distamp.data.source import DataSet
from distamp.errors import DistampError
from distamp.internals.layers import variables_of
from distamp.internals.optimizers import trained_by
from distamp.internals.randomness import set_rank_of_draws
from distamp.run import tracking
from distamp.run.evaluation import Evaluation, averaged_weights
from distamp.run.keras_metrics import build_metrics
from distamp.run.loop import Loop
from distamp.run.precision_report import PrecisionReport
from distamp.run.progress import Progress
from distamp.run.scores import as_scores
from distamp.run.storage import Storage
from distamp.scaling import Plan, make_plan
from distamp.step.context import Context
from distamp.step.logs import Logs
from distamp.step.optimizer import DistributedOptimizer
from distamp.step.precision import configure_precision
from distamp.tasks.task import as_task


class Planner:
    """`run.plan(examples=...)` makes the plan, and from then on `run.plan` stands for it."""

    def __init__(self, make: Callable[[int], Plan]) -> None:
        self._make = make
        self._plan: Plan | None = None

    def __call__(self, examples: int) -> Plan:
        if self._plan is None:
            self._plan = self._make(examples)
        return self._plan

    def __getattr__(self, name: str) -> Any:
        if self._plan is None:
            raise DistampError("the run has no plan yet; call run.plan(examples=len(data.train)) first")
        return getattr(self._plan, name)

    def __str__(self) -> str:
        return str(self._plan)


class Run:
    """Resumes, saves, stops and watches one training loop, on every rank. `distamp.main` makes it."""

    def __init__(self, job: Job, command: Command, hooks: Sequence[object]) -> None:
        self.config: Any = command.config
        self.cluster = job.cluster
        self.precision = configure_precision(self.config.precision)
        self.context = Context(self.config, precision=self.precision, flags=Flags(job.cluster), tracked={})
        self.plan = Planner(self._make_plan)
        self.precision_report: PrecisionReport | None = None  # from the first step on, unless that is eager
        self.usage: dict[str, Any] = {}  # of the last log interval
        self._job, self._command, self._hooks = job, command, hooks
        self._tracked: dict[str, Any] = self.context.tracked  # type: ignore[assignment]
        self._storage: Storage | None = None
        self._loop: Loop | None = None
        self._evaluations: dict[tuple[int, ...], tuple[Evaluation, object]] = {}
        build_metrics(self.config.eval.metrics)  # so that a mistake in them shows before training
        self._seed_everything()

    def track(self, **things: Any) -> None:
        """Names the models, optimizers and variables that are saved, restored, and compared between ranks."""
        if self._loop:
            raise DistampError("run.track comes before the loop, since a resumed run restores all at its start")
        tracking.add(self._tracked, things)

    def batches(self, source: Any) -> Iterator[Batch]:
        """This rank's batch for each update that is left. On a signal it saves, and leaves the training function."""
        if self._loop:
            raise DistampError("run.batches covers all epochs; loop over it once, and read run.epoch inside")
        self.data = DataSet.around(source)
        if source is self.data.test is not self.data.train:
            self.data = dataclasses.replace(self.data, train=source)
        if len(self.data.train) != self.plan.examples_per_epoch:
            raise DistampError(
                f"the plan is for {self.plan.examples_per_epoch} examples, but the source has {len(self.data.train)}"
            )
        tracking.complete(self.context)
        assert self._storage
        self._loop = Loop(self, self._job, self._command, self._storage, self._hooks)
        return self._loop.start(self._feed(self.data, self.plan.accumulate))

    def log(self, values: Mapping[str, Any]) -> None:
        """Adds a step's logs, or a dict of this rank's own numbers, to the means of the next log line."""
        is_first = not isinstance(values, Logs) or values.step is self.train_steps[0]
        self._running().log(values, prefix="" if is_first else f"{values.step.name}/")  # type: ignore[attr-defined]

    def is_due(self, work: str) -> bool:
        """Whether "eval", "log" or "checkpoint" falls on the update just made. All ranks get the same answer."""
        return self._running().is_due(work)

    def evaluate(self, model: Any, task: Any, source: Any) -> dict[str, Any]:
        """The task's scores and `eval.metrics` over every example of the source, with the EMA if one is kept."""
        key = (id(model), id(task), id(source))
        if key not in self._evaluations:
            data = DataSet.around(source)
            batches = self._feed(data).evaluation(source if source is data.train else None)
            xla, fuses = any(step.xla for step in self.train_steps), any(step.fuses for step in self.train_steps)
            evaluation = Evaluation(
                self.cluster, self.config, model, as_task(task), batches, xla=xla, fuses=fuses and not xla
            )
            self._evaluations[key] = evaluation, (model, task, source)  # which keeps their ids from being used again
        return self._evaluate(self._evaluations[key][0])

    def report(self, scores: Mapping[str, Any]) -> None:
        """Writes an evaluation's line, from rank 0's scores. They pick the best checkpoint, and may end the run."""
        self._running().report(self.cluster.gather(as_scores(scores))[0])

    def finish(self) -> None:
        """Ends the run early, with a last evaluation, the final weights and a summary. Any rank may ask."""
        self._running().wants_to_finish = True

    def patiently(self) -> contextlib.AbstractContextManager[None]:
        """For slow work of your own inside the loop, which the watchdog would take for a hang."""
        return watchdog.patiently()

    @property
    def progress(self) -> Progress:
        assert self.plan.ranks and self._storage
        return self._storage.progress

    @property
    def directory(self) -> Path:
        assert self.plan.ranks and self._storage
        return self._storage.directory

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def epoch(self) -> float:
        return float(self.progress.examples / self.plan.examples_per_epoch)

    @property
    def seed(self) -> int:
        """New at each step and the same on all ranks, so that a random change to weights keeps them equal."""
        return int(np.random.SeedSequence([self.config.seed, self.progress.examples]).generate_state(1)[0] >> 1)

    @property
    def is_over(self) -> bool:
        return self.step >= self.plan.steps or bool(self.progress.finished_early)

    @property
    def train_steps(self) -> list[Any]:
        return self.context.steps

    @property
    def models(self) -> dict[str, keras.Model]:
        return {name: thing for name, thing in self._tracked.items() if isinstance(thing, keras.Model)}

    @property
    def trained_models(self) -> dict[str, keras.Model]:
        trained = {id(variable) for optimizer in self.optimizers for variable in trained_by(optimizer)}
        return {name: each for name, each in self.models.items() if trained.intersection(map(id, variables_of(each)))}

    @property
    def model(self) -> keras.Model:
        """The one that is tracked as "model", or else the first that is trained."""
        return self.models.get("model") or next(iter(self.trained_models.values()))

    @property
    def optimizers(self) -> list[DistributedOptimizer]:
        return self.context.optimizers

    @property
    def optimizer(self) -> DistributedOptimizer:
        return self.train_steps[0].optimizer if self.train_steps else self.optimizers[0]

    @property
    def skipped_steps(self) -> int:
        return sum(int(optimizer.skipped_steps.numpy()) for optimizer in self.optimizers)

    def train_with(self, function: Callable[[Run], None]) -> None:
        try:
            function(self)
            if self._loop is None:
                raise DistampError("nothing was trained; loop over run.batches(data.train)")
            evaluations = [evaluation for evaluation, _ in self._evaluations.values()]
            self._loop.finish(lambda: self.report(self._evaluate(evaluations[0])) if len(evaluations) == 1 else None)
        except Exception:
            if self._loop:
                self._loop.keep_for_restart()
            raise
        finally:
            if self._loop:
                self._loop.close()

    def _make_plan(self, examples: int) -> Plan:
        """A checkpoint in the run directory decides where the plan goes on from."""
        plan = make_plan(self.config, ranks=self.cluster.size, examples=examples)
        self._job.watchdog.allow_slow_work()
        self._storage = Storage(self._job, self.config.run_dir, self.config.checkpoint.keep, self._command)
        self.context.plan = self._storage.continue_plan(plan)
        self._seed_everything()  # again, since the code that loads the data may have set a seed of its own
        return self.context.plan

    def _seed_everything(self) -> None:
        if not self.context.steps and not self._tracked:
            keras.utils.set_random_seed(self.config.seed)
            set_rank_of_draws(0)

    def _feed(self, data: DataSet, accumulate: int = 1) -> Feed:
        shard = Shard(self.cluster.rank, self.cluster.size, self.plan.per_rank, accumulate)
        return Feed(data, self.config.data.augment, shard, self.cluster.device, self.cluster.threads)

    def _evaluate(self, evaluation: Evaluation) -> dict[str, Any]:
        loop = self._loop
        if loop:
            loop.before_evaluation()
        with averaged_weights(self.optimizers):
            scores = evaluation(loop.is_asked_to_stop if loop else bool)
        return self._running().stop() if scores is None else as_scores(scores)

    def _running(self) -> Loop:
        if self._loop is None:
            raise DistampError("the run has not started; make this call inside or after the loop over run.batches")
        return self._loop
