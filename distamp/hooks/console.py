"""Whole lines of progress, which stay readable under a launcher and in a job's log."""

from typing import Any

from distamp.training.run import Run


class Console:
    def __init__(self, setting: str) -> None:
        self._setting = setting

    def on_start(self, run: Run) -> None:
        _say(
            f"{run.plan}\n"
            f"model          {run.model.name}, {run.model.count_params():,} parameters\n"
            f"running in     {self._setting}\n"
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

    def on_end(self, run: Run, record: dict[str, Any]) -> None:
        _say(f"finished at {record['examples_per_second']:,.0f} examples/s; the results are in {run.directory}")


def _say(text: str) -> None:
    print(text, flush=True)
