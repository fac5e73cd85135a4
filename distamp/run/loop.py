"""The clock of a run. It hands out batches, and logs, checks, saves and stops when those are due."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from distamp.batch import Batch
from distamp.cluster import launcher, replicas, watchdog
from distamp.cluster.job import Job, WorkersChanged
from distamp.config import Command
from distamp.config.durations import parse_duration
from distamp.data.pipeline import Feed
from distamp.errors import DistampError, Stopped, suggest
from distamp.internals.graphs import optimized_nodes
from distamp.internals.randomness import Stream
from distamp.run import scores
from distamp.run.benchmark import benchmark
from distamp.run.logbook import Logbook
from distamp.run.precision_report import PrecisionReport
from distamp.run.state import State
from distamp.run.storage import Storage
from distamp.run.timing import Pace, Periodic
from distamp.run.usage import StepTime, measure_usage
from distamp.run.weights import load_weights
from distamp.run_directory import to_json

if TYPE_CHECKING:
    from distamp.run.run import Run

# The methods that a hook may have. Each takes the run, and the last four a record as well.
EVENTS = ("on_start", "before_step", "after_step", "on_exit", "on_log", "on_eval", "on_stop", "on_end")
# Whatever the other intervals are, NaN, unequal replicas and slow ranks are noticed within this.
CHECK_EVERY = parse_duration("1 minute", ("minutes",))
SLOW_STEP_SECONDS = 0.25


class Loop:
    """Each turn has two halves. The user's code makes the update, and then perhaps evaluates.

    The first half ends when that code asks what is due, or else when it asks for the next batch.
    """

    def __init__(self, run: "Run", job: Job, command: Command, storage: Storage, hooks: Sequence[object]) -> None:
        self._run, self._job, self._command, self._storage = run, job, command, storage
        self._config, self._progress, self._plan = command.config, storage.progress, run.plan(0)
        assert run.context.flags and run.context.tracked is not None
        self._flags = run.context.flags
        self._is_training = not (command.eval_only or command.benchmark)
        self._state = State(run.cluster, run.context.tracked, hooks)
        self._listeners = {
            e: [getattr(hook, e) for hook in hooks if hasattr(hook, e) and self._is_training] for e in EVENTS
        }
        every = {"check": CHECK_EVERY} | {
            name: getattr(self._config, name).every for name in ("log", "eval", "checkpoint")
        }
        self._periodic = {name: Periodic(length, self._plan.examples_per_epoch) for name, length in every.items()}
        self._pace = Pace(run.cluster, self._progress, self._plan.global_batch)
        self._logbook = Logbook(run.cluster, self._progress)
        self.wants_to_finish = False
        self._asked: set[str] = set()  # by any rank
        self._was_due: list[str] = []
        self._end_update: Callable[[], None] | None = None  # while a turn is in its first half
        self._has_new_scores = self._is_inside = False
        self._last_step_seconds = 0.0
        self._checked_step = self._saved_step = -1
        self._turns: Generator[Batch] | None = None

    def start(self, feed: Feed) -> Iterator[Batch]:
        run, progress = self._run, self._progress
        self._storage.begin(feed.data.fingerprint(), writes=self._is_training)
        if progress.step:
            self._state.restore(progress, self._storage.arrays, keeps_scale=progress.precision == str(run.precision))
        elif origin := self._config.init_from:
            for name, model in run.trained_models.items():
                run.cluster.on_rank_0(lambda name=name, model=model: load_weights(model, origin, name))  # type: ignore[misc]
        self._storage.arrays.clear()
        replicas.make_equal(run.cluster, self._state.replicated)
        progress.precision = str(run.precision)
        self._had_finished = run.is_over and not progress.due
        remaining = 2**40 if self._command.benchmark else max(self._plan.steps - run.step, 1)
        self._turns = self._all_turns(
            iter(feed.training(seed=self._config.seed, start=progress.examples, batches=remaining))
        )
        return self._turns

    def _all_turns(self, stream: Iterator[Batch]) -> Generator[Batch]:
        run = self._run
        self._is_inside = True
        self._tell("on_start")
        if self._command.eval_only or "eval" in self._progress.due:
            first = next(stream)
            yield from self._turn_for_evaluation(first)
            stream = itertools.chain([first], stream)
        self._job.watchdog.expect_progress()
        if self._command.benchmark:
            yield from benchmark(run, lambda: self._turn(stream), self._usage)
            raise Stopped
        while not run.is_over:
            if "resize" in self._asked:
                raise WorkersChanged
            yield from self._turn(stream)
        self._is_inside = False
        self._job.watchdog.allow_slow_work()  # for whatever follows the user's loop

    def _turn(self, stream: Iterator[Batch]) -> Generator[Batch, None, StepTime]:
        run, started, is_first = self._run, time.perf_counter(), not self._last_step_seconds
        self._tell("before_step")
        with contextlib.ExitStack() as first_half:
            nodes: Any = ()
            if is_first:
                first_half.enter_context(watchdog.patiently())
                if run.precision.method == "rewrite":  # its result exists only once the step runs
                    nodes = first_half.enter_context(optimized_nodes())
            asked = time.perf_counter()
            batch = next(stream)
            waited, spent = time.perf_counter() - asked, []

            def end_update() -> None:
                first_half.close()
                if is_first:
                    self._report_precision(nodes)
                spent.append(self._advance(started, waited))

            self._end_update = end_update
            self._flags.set(self._wishes())
            with self._own_draws():
                yield batch
            self._end_first_half()
        self._end_turn()
        return spent[0]

    def _turn_for_evaluation(self, batch: Batch) -> Generator[Batch]:
        """Only the user's loop can evaluate. So it gets a batch that its steps ignore, and then all is restored."""

        def restore() -> None:
            self._run.context.is_paused = False
            rewind()
            self._was_due = ["eval"]

        rewind = self._state.mark(self._progress)
        self._run.context.is_paused, self._end_update = True, restore
        with self._own_draws(self._plan.global_batch):
            yield batch
        self._end_first_half()
        if self._command.eval_only:
            if not self._has_new_scores:
                raise DistampError(
                    '--eval-only: the loop reports no scores; call run.report under `if run.is_due("eval")`'
                )
            raise Stopped
        self._end_turn()

    def _own_draws(self, earlier: int = 0) -> Stream:
        """What the user's loop draws between its steps follows from the run's position too."""
        seed, rank, position = self._config.seed, self._run.cluster.rank, self._progress.examples - earlier
        random.seed(seed + 1_000_003 * position)  # alike on all ranks, since people choose among steps with it
        np.random.seed(hash((seed, rank, position)) % 2**32)
        return Stream(("loop", seed, rank), lambda: position)

    def _end_first_half(self) -> None:
        end, self._end_update = self._end_update, None
        if end:
            end()

    def _advance(self, started: float, waited: float) -> StepTime:
        run, progress = self._run, self._progress
        watchdog.arrive()
        self._asked = set(self._flags.take())
        if self._is_training:
            progress.step += 1
            progress.examples += self._plan.global_batch
            np.random.seed(hash((self._config.seed, progress.examples)) % 2**32)  # hooks must draw alike
            self._tell("after_step")
        self._last_step_seconds = time.perf_counter() - started
        spent = StepTime(self._last_step_seconds, waited, sum(step.exchange_seconds for step in run.train_steps))
        # The flags were read before this step. After a slow step, read them again, so that a stop does not wait for
        # the next one. A lone rank has nobody to ask.
        if "slow_step" in self._asked or (self.wants_to_finish and run.cluster.size == 1):
            self.is_asked_to_stop()
        if not self._is_training:
            return spent
        self._pace.add_step(spent)
        self._note_finish()
        progress.due = [
            name
            for name, periodic in self._periodic.items()
            if run.is_over or name in self._asked or periodic.period_has_ended(progress, self._plan.global_batch)
        ]
        self._was_due = list(progress.due)
        if progress.due:
            self._pace.wait_for_device()
        self._do("log", self._log)
        self._do("check", self._check)
        return spent

    def _end_turn(self) -> None:
        if not self._is_training:
            if "stop" in self._asked:
                self.stop()
            return
        self._do("eval", lambda: None)
        if self._has_new_scores:
            self._judge()
        self._do("checkpoint", self._save)
        if "stop" in self._asked and not self._run.is_over:
            self.stop()

    def _judge(self) -> None:
        progress, was_over = self._progress, self._run.is_over
        self._has_new_scores = False
        self.is_asked_to_stop()  # a hook may have asked to finish on seeing the scores
        try:
            is_best = scores.judge(progress, self._config.eval)
        except DistampError:
            self._save()  # so that the fix loses nothing
            raise
        if was_over and progress.step >= self._plan.steps:
            progress.finished_early = ""
        self._note_finish()
        if self._run.is_over and not was_over and "log" not in self._was_due:
            self._log()
        if (is_best or self._run.is_over) and "checkpoint" not in progress.due:
            progress.due.append("checkpoint")

    def _note_finish(self) -> None:
        if "finish" in self._asked and not self._run.is_over:
            self._progress.finished_early = "as run.finish() asked"

    def _wishes(self) -> list[str]:
        wishes = {name: periodic.time_is_up() for name, periodic in self._periodic.items()}
        wishes["stop"] = self._job.interruptions.reason is not None
        wishes["finish"] = self.wants_to_finish
        wishes["resize"] = self._job.hosts_have_changed
        wishes["slow_step"] = self._last_step_seconds > SLOW_STEP_SECONDS
        return [name for name, is_wished in wishes.items() if is_wished]

    def _do(self, name: str, work: Callable[[], None]) -> None:
        if name in self._progress.due:
            self._progress.due.remove(name)
            work()
            self._periodic[name].restart()

    def is_due(self, work: str) -> bool:
        if work not in ("eval", "log", "checkpoint"):
            raise DistampError(f"run.is_due: {work!r} is no interval; {suggest(work, ['eval', 'log', 'checkpoint'])}")
        steps = self._run.train_steps
        if steps and not any(step.calls for step in steps):
            raise DistampError("run.is_due tells of the update just made; move it below the step")
        self._end_first_half()
        return work in self._was_due

    def is_asked_to_stop(self) -> bool:
        watchdog.arrive()
        self._asked |= set(self._flags.exchange(self._wishes()))
        return "stop" in self._asked

    def log(self, values: Mapping[str, Any], prefix: str) -> None:
        if not self._run.context.is_paused:
            self._logbook.add(values, prefix)

    def before_evaluation(self) -> None:
        self._end_first_half()
        if self._is_training:
            self._check()

    def report(self, new: dict[str, Any]) -> None:
        self._end_first_half()
        progress, record = self._progress, {"step": self._run.step, "eval": new}
        if self._command.eval_only and self._run.cluster.rank == 0:
            print(to_json(record), end="", flush=True)
        if self._command.eval_only or not self._had_finished:
            progress.scores = {**progress.scores, **new} if progress.scores_step == progress.step else new
            progress.scores_step, self._has_new_scores = progress.step, True
            self._tell("on_eval", record)

    def stop(self) -> NoReturn:
        """An evaluation that is cut short stays due, in the checkpoint too."""
        run = self._run
        if self._is_training:
            self._progress.due = [name for name in self._progress.due if name == "eval"]
            if self._saved_step != run.step:
                self._save()
        reason = next(filter(None, run.cluster.gather(self._job.interruptions.reason)))
        self._tell("on_stop", {"step": run.step, "steps": self._plan.steps, "reason": reason})
        if not self._is_training:
            raise DistampError(f"stopped by {reason}, with no result")
        raise Stopped

    def finish(self, evaluate_again: Callable[[], None]) -> None:
        """After the user's function has returned, also by a `break` out of its loop."""
        run, progress = self._run, self._progress
        if self._is_inside:
            self._leave_early(evaluate_again)
        if self._has_new_scores:
            self._end_turn()
        if any(optimizer.skipped_steps.numpy() == optimizer.iterations.numpy() > 0 for optimizer in run.optimizers):
            raise DistampError(
                f"the loss or its gradients were NaN or inf in all {run.step} steps, so nothing was learned; "
                "look for NaN in the data, or lower the loss scale"
            )
        summary = {
            "world_size": run.cluster.size,
            "global_batch": self._plan.global_batch,
            "learning_rate": self._plan.learning_rate,
            "steps": run.step,
            "examples_per_second": self._pace.examples_per_second(),
            "eval": progress.scores if progress.scores_step == run.step else {},
            "half_precision_share": run.precision_report and run.precision_report.half_share,
            "usage": self._usage(self._pace.overall.time, self._pace.overall.steps),
        }
        self._job.watchdog.allow_slow_work()
        self._tell("on_end", summary)
        run.cluster.gather("rank 0 has written the results")

    def _leave_early(self, evaluate_again: Callable[[], None]) -> None:
        if not self._is_training:
            raise Stopped
        progress, has_updated = self._progress, self._flags.were_carried
        if has_updated:
            self._end_first_half()
        self._end_update = None
        assert self._turns
        self._turns.close()
        if self._flags.exchange(["out_of_data"])["out_of_data"] < self._run.cluster.size:
            raise DistampError("this rank has left the loop while others have not; call run.finish() instead of break")
        progress.finished_early = "since the loop was left" if progress.step < self._plan.steps else ""
        if "log" not in self._was_due:
            self._log()
        if progress.scores_step != progress.step:
            evaluate_again()
        progress.due = ["checkpoint"]
        self._end_turn()

    def keep_for_restart(self) -> None:
        """In an elastic job every rank keeps the state, since any may be the next rank 0."""
        if launcher.is_elastic() and self._turns:
            for step in self._run.train_steps:
                step.abandon_update()
            self._logbook.read()
            self._job.memory["snapshot"] = self._state.capture(self._progress)

    def close(self) -> None:
        if self._turns:
            self._turns.close()
            self._tell("on_exit")

    def _report_precision(self, rewritten: Any) -> None:
        run = self._run
        if graphs := [step.graph for step in run.train_steps if step.graph]:
            run.precision_report = PrecisionReport(run.precision, run.cluster, graphs, rewritten)
            run.precision_report.require_half_precision()

    def _log(self) -> None:
        run = self._run
        logs = run.train_steps[0].last_logs if run.train_steps else None
        record = {
            "step": run.step,
            "epoch": run.epoch,
            **self._logbook.take_means(),
            "lr": logs.learning_rate if logs else float(np.asarray(run.optimizer.learning_rate)),
            "loss_scale": float(run.optimizer.loss_scale.numpy()),
            "skipped_steps": run.skipped_steps,
            "examples_per_second": self._pace.recent_examples_per_second(),
        }
        recent = self._pace.take_recent()
        run.usage = self._usage(recent.time, recent.steps)
        self._tell("on_log", record)
        for optimizer in run.optimizers:
            optimizer.require_progress()

    def _check(self) -> None:
        if self._checked_step != self._run.step:
            self._checked_step = self._run.step
            watchdog.arrive()
            self._state.require_sound(self._run.step)
            self._pace.name_slow_ranks()

    def _save(self) -> None:
        self._check()  # so that no checkpoint holds what a faulty rank has spoilt
        self._logbook.gather()
        self._storage.save(self._state)
        self._saved_step = self._run.step

    def _usage(self, total: StepTime, steps: int) -> dict[str, Any]:
        watchdog.arrive()
        report = self._run.precision_report
        flops = report.flops * self._plan.accumulate * steps if report else 0
        return (
            measure_usage(self._run.cluster, total, flops, is_half=self._run.precision.mode != "fp32") if steps else {}
        )

    def _tell(self, event: str, *record: dict[str, Any]) -> None:
        for listener in self._listeners[event]:
            listener(self._run, *record)
