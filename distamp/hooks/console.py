"""Progress on rank 0: whole lines, which stay readable in a job's log, and on a terminal a live bar below them."""

import datetime
import shlex
import sys
from typing import Any

from rich import progress

from distamp.cluster import launcher
from distamp.precision.modes import Precision
from distamp.run_directory import CONFIG, to_json
from distamp.training.run import Run
from distamp.training.usage import describe_usage


class Console:
    def __init__(self, precision: Precision, *, xla: bool) -> None:
        self._precision, self._xla = precision, xla
        self._limits_told: set[str] = set()
        self._has_told_precision = False
        # mpirun gives its ranks a terminal too, but tags and mixes what they write to it.
        is_live = sys.stdout.isatty() and not launcher.launched_as().variable
        columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
        self._bar = (
            progress.Progress("step", *columns, "left", refresh_per_second=2, transient=True) if is_live else None
        )

    def on_start(self, run: Run) -> None:
        devices = ("GPUs" if run.cluster.on_gpu else "CPUs") + " with XLA" * self._xla
        _say(
            f"{run.plan}\n"
            f"model          {run.model.name}, {run.model.count_params():,} parameters\n"
            f"running in     {self._precision}, on {devices}\n"
            f"run directory  {run.directory}"
        )
        if self._bar:
            self._task = self._bar.add_task("", total=run.plan.steps, completed=run.step)
            self._bar.start()

    def after_step(self, run: Run) -> None:
        if not self._has_told_precision:
            self._has_told_precision = True
            _say(
                "\n".join(run.report.lines())
                if run.report
                else "half precision not measured: an eager step has no graph"
            )
        if self._bar:
            self._bar.update(self._task, completed=run.step)

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        line = "step {step}/{steps}  epoch {epoch:.2f}  loss {loss:.4f}  lr {lr:.3g}"
        line += "  {examples_per_second:,.0f} examples/s"
        if record["loss_scale"] != 1 or record["skipped_steps"]:
            line += "  loss scale {loss_scale:g}  skipped {skipped_steps}"
        left = round((run.plan.steps - run.step) * run.plan.global_batch / record["examples_per_second"])
        _say(line.format(steps=run.plan.steps, **record) + f"  {datetime.timedelta(seconds=left)} left")
        if run.usage and run.usage["limit"] not in self._limits_told and run.step < run.plan.steps:
            self._limits_told.add(run.usage["limit"])
            _say(describe_usage(run.usage))

    def on_eval(self, run: Run, record: dict[str, Any]) -> None:
        scores = "  ".join(f"{name} {value:.4f}" for name, value in record["eval"].items() if name != "examples")
        _say(f"eval at step {run.step}: {scores}  on {record['eval']['examples']} examples")

    def on_stop(self, run: Run, record: dict[str, Any]) -> None:
        _say(
            "stopped by {reason} at step {step} of {steps}, and saved; ".format(**record)
            + f"to go on, pass {shlex.quote(str(run.directory / CONFIG))} to train.py"
        )

    def on_end(self, run: Run, record: dict[str, Any]) -> None:
        if record["usage"]:
            _say(describe_usage(record["usage"]))
        _say(f"finished at {record['examples_per_second']:,.0f} examples/s; the results are in {run.directory}")

    def on_exit(self, run: Run) -> None:
        if self._bar:
            self._bar.stop()


def print_evaluation(run: Run, scores: dict[str, float] | None) -> None:
    """As the line that metrics.jsonl would have."""
    if run.cluster.rank == 0:
        _say(to_json({"step": run.step, "eval": scores}).strip())


def _say(text: str) -> None:
    print(f"{text}\n", end="", flush=True)  # one write, or a launcher may split the line
