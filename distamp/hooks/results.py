"""Writes the run directory as the run goes."""

import math
import os
from pathlib import Path
from typing import Any

from distamp import run_directory as files
from distamp.config import yaml_dialect
from distamp.data import DataSet
from distamp.errors import DistampError
from distamp.training import checkpoint_files
from distamp.training.evaluation import averaged_weights
from distamp.training.run import Run


class Results:
    def __init__(self, precision: str, data: DataSet) -> None:
        self._precision, self._data = precision, data

    def on_start(self, run: Run) -> None:
        directory = run.directory
        if run.step < run.plan.steps:
            (directory / files.SUMMARY).unlink(missing_ok=True)
        (directory / files.STOPPED).unlink(missing_ok=True)
        checkpoint_files.set_aside_after(directory / files.CHECKPOINTS, run.progress.examples)
        files.write_config(directory, yaml_dialect.dump(run.progress.config | {"run_dir": str(directory)}))
        files.write_text(directory / files.INPUTS, files.to_json(self._data.describe(), 2))
        files.keep_records(directory / files.METRICS, lambda record: _is_past(record, run))

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        files.append(run.directory / files.METRICS, files.to_json(record).encode())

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


def _is_past(record: dict[str, Any], run: Run) -> bool:
    """False for a line that the resumed run will write again."""
    is_due_again = ("eval" if "eval" in record else "log") in run.progress.due
    return record["step"] < run.step + (not is_due_again)
