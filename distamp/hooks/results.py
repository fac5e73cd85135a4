"""Writes the run directory as the run goes."""

import json
import math
import os
from pathlib import Path
from typing import Any

from distamp.config import yaml_dialect
from distamp.errors import DistampError
from distamp.training import checkpoint_files
from distamp.training import run_directory as files
from distamp.training.evaluation import averaged_weights
from distamp.training.run import Run


class Results:
    def __init__(self, precision: str) -> None:
        self._precision = precision

    def on_start(self, run: Run) -> None:
        directory = run.directory
        if run.step < run.plan.steps:
            (directory / files.SUMMARY).unlink(missing_ok=True)
        (directory / files.STOPPED).unlink(missing_ok=True)
        checkpoint_files.set_aside_after(directory / files.CHECKPOINTS, run.progress.examples)
        files.write_config(directory, yaml_dialect.dump(run.progress.config | {"run_dir": str(directory)}))
        if (directory / files.METRICS).exists():
            lines = (directory / files.METRICS).read_text(errors="replace").splitlines()
            files.write_text(directory / files.METRICS, "".join(f"{line}\n" for line in lines if _is_past(line, run)))

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        path = run.directory / files.METRICS
        with files.writing(path), path.open("a", encoding="utf-8") as file:
            file.write(files.to_json(record))

    on_eval = on_log

    def on_stop(self, run: Run, record: dict[str, Any]) -> None:
        files.write_text(run.directory / files.STOPPED, files.to_json(record, 2))
        if marker := os.environ.get("DISTAMP_STOP_FILE"):  # for a job script, which does not know the run directory
            with files.writing(Path(marker)):
                Path(marker).write_text(record["reason"])

    def on_end(self, run: Run, record: dict[str, Any]) -> None:
        if (run.directory / files.SUMMARY).exists():
            return  # it had finished before
        with averaged_weights(run.optimizer.inner_optimizer), files.atomically(run.directory / files.WEIGHTS) as path:
            run.model.save_weights(path)
        if not math.isfinite(record["eval"]["loss"]):
            raise DistampError(
                "the final evaluation's loss is NaN or inf; look for NaN in the test data, or lower the "
                f"learning rate. The weights are in {run.directory / files.WEIGHTS}"
            )
        # Last, so that its presence means a finished run.
        files.write_text(run.directory / files.SUMMARY, files.to_json({**record, "precision": self._precision}, 2))


def _is_past(line: str, run: Run) -> bool:
    """False for a line that a kill has torn, and for one that the resumed run will write again."""
    try:
        record = json.loads(line)
    except ValueError:
        return False
    is_due_again = ("eval" if "eval" in record else "log") in run.progress.due
    return record["step"] < run.step + (not is_due_again)
