"""Whole lines of progress, which stay readable under a launcher and in a job's log."""

import shlex
from typing import Any

from distamp.precision.modes import Precision
from distamp.training.run import Run
from distamp.training.run_directory import CONFIG, to_json


class Console:
    def __init__(self, precision: Precision, *, xla: bool) -> None:
        self._precision, self._xla = precision, xla

    def on_start(self, run: Run) -> None:
        devices = ("GPUs" if run.cluster.on_gpu else "CPUs") + " with XLA" * self._xla
        _say(
            f"{run.plan}\n"
            f"model          {run.model.name}, {run.model.count_params():,} parameters\n"
            f"running in     {self._precision}, on {devices}\n"
            f"run directory  {run.directory}"
        )

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        line = "step {step}/{steps}  epoch {epoch:.2f}  loss {loss:.4f}  lr {lr:.3g}"
        line += "  {examples_per_second:,.0f} examples/s"
        if record["loss_scale"] != 1 or record["skipped_steps"]:
            line += "  loss scale {loss_scale:g}  skipped {skipped_steps}"
        _say(line.format(steps=run.plan.steps, **record))

    def on_eval(self, run: Run, record: dict[str, Any]) -> None:
        scores = "  ".join(f"{name} {value:.4f}" for name, value in record["eval"].items() if name != "examples")
        _say(f"eval at step {run.step}: {scores}  on {record['eval']['examples']} examples")

    def on_stop(self, run: Run, record: dict[str, Any]) -> None:
        _say(
            "stopped by {reason} at step {step} of {steps}, and saved; ".format(**record)
            + f"to go on, pass {shlex.quote(str(run.directory / CONFIG))} to train.py"
        )

    def on_end(self, run: Run, record: dict[str, Any]) -> None:
        _say(f"finished at {record['examples_per_second']:,.0f} examples/s; the results are in {run.directory}")


def print_evaluation(run: Run, scores: dict[str, float] | None) -> None:
    """As the line that metrics.jsonl would have."""
    if run.cluster.rank == 0:
        _say(to_json({"step": run.step, "eval": scores}).strip())


def _say(text: str) -> None:
    print(f"{text}\n", end="", flush=True)  # one write, or a launcher may split the line
