"""Progress on rank 0: whole lines, which stay readable in a job's log, and on a terminal a live bar below them."""

import contextlib
import datetime
import os
import shlex
import sys
from typing import Any

from rich import progress

from distamp.cluster import launcher
from distamp.data import describe_data
from distamp.run.logbook import STANDARD_LOGS
from distamp.run.run import Run
from distamp.run.usage import describe_usage
from distamp.run_directory import CONFIG


class Console:
    def __init__(self) -> None:
        self._limits_told: set[str] = set()
        self._has_told_precision = False
        # mpirun gives its ranks a terminal too, but tags and mixes what they write to it.
        is_live = _take_the_launchers_terminal() or (sys.stdout.isatty() and not launcher.launched_as().variable)
        columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
        self._bar = (
            progress.Progress("step", *columns, "left", refresh_per_second=2, transient=True) if is_live else None
        )

    def on_start(self, run: Run) -> None:
        devices = "GPUs" if run.cluster.on_gpu else "CPUs"
        if any(step.xla for step in run.train_steps):
            devices += " with XLA"
        lines = [str(run.plan), *describe_data(run.data)]
        lines += [f"{name:<14} {model.name}, {model.count_params():,} parameters" for name, model in run.models.items()]
        _say("\n".join([*lines, f"running in     {run.precision}, on {devices}", f"run directory  {run.directory}"]))
        if self._bar:
            self._task = self._bar.add_task("", total=run.plan.steps, completed=run.step)
            self._bar.start()

    def after_step(self, run: Run) -> None:
        if not self._has_told_precision:
            self._has_told_precision = True
            _say(
                "\n".join(run.precision_report.lines())
                if run.precision_report
                else "half precision not measured: there is no compiled step"
            )
        if self._bar:
            self._bar.update(self._task, completed=run.step)

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        own = "".join(f"  {name} {value:.4f}" for name, value in record.items() if name not in STANDARD_LOGS)
        line = "step {step}/{steps}  epoch {epoch:.2f}  loss {loss:.4f}{own}  lr {lr:.3g}"
        line += "  {examples_per_second:,.0f} examples/s"
        if record["loss_scale"] != 1 or record["skipped_steps"]:
            line += "  loss scale {loss_scale:g}  skipped {skipped_steps}"
        left = round((run.plan.steps - run.step) * run.plan.global_batch / record["examples_per_second"])
        _say(
            line.format_map({**record, "steps": run.plan.steps, "own": own})
            + f"  {datetime.timedelta(seconds=left)} left"
        )
        if run.usage and run.usage["limit"] not in self._limits_told and run.step < run.plan.steps:
            self._limits_told.add(run.usage["limit"])
            _say(describe_usage(run.usage))

    def on_eval(self, run: Run, record: dict[str, Any]) -> None:
        numbers = {name: value for name, value in record["eval"].items() if not isinstance(value, list)}
        examples = f"  on {numbers.pop('examples')} examples" if "examples" in numbers else ""
        _say(
            f"eval at step {run.step}: "
            + "  ".join(f"{name} {value:.4f}" for name, value in numbers.items())
            + examples
        )

    def on_stop(self, run: Run, record: dict[str, Any]) -> None:
        _say(
            "stopped by {reason} at step {step} of {steps}, and saved; ".format(**record)
            + f"to go on, pass {shlex.quote(str(run.directory / CONFIG))} to train.py"
        )

    def on_end(self, run: Run, record: dict[str, Any]) -> None:
        if run.progress.finished_early:
            _say(f"ended at step {run.step} of {run.plan.steps}, {run.progress.finished_early}")
        if record["usage"]:
            _say(describe_usage(record["usage"]))
        _say(f"finished at {record['examples_per_second']:,.0f} examples/s; the results are in {run.directory}")

    def on_exit(self, run: Run) -> None:
        if self._bar:
            self._bar.stop()


def _take_the_launchers_terminal() -> bool:
    """Makes it this rank's output, if launch/local.sh has named one."""
    with contextlib.suppress(KeyError, OSError):  # after `su`, it belongs to somebody else
        terminal = os.open(os.environ["DISTAMP_TERMINAL"], os.O_WRONLY | os.O_NOCTTY)
        sys.stdout.flush()
        os.dup2(terminal, sys.stdout.fileno())
        os.close(terminal)
        return True
    return False


def _say(text: str) -> None:
    print(f"{text}\n", end="", flush=True)  # one write, or a launcher may split the line
