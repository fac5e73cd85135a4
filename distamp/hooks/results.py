"""Writes the run directory as the run goes."""

import math
from typing import Any

from distamp.errors import DistampError
from distamp.training import run_directory as files
from distamp.training.evaluation import averaged_weights
from distamp.training.run import Run


class Results:
    def __init__(self, config_yaml: str, precision: str) -> None:
        self._config_yaml = config_yaml
        self._precision = precision

    def on_start(self, run: Run) -> None:
        files.write_text(run.directory / files.CONFIG, self._config_yaml)

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        with (run.directory / files.METRICS).open("a", encoding="utf-8") as file:
            file.write(files.to_json(record))

    on_eval = on_log

    def on_end(self, run: Run, record: dict[str, Any]) -> None:
        with averaged_weights(run.optimizer.inner_optimizer):
            files.write_weights(run.directory, run.model)
        if not math.isfinite(record["eval"]["loss"]):
            raise DistampError(
                f"the final evaluation's loss is NaN or inf; look for NaN in the test data, or lower the "
                f"learning rate. The weights are in {run.directory / files.WEIGHTS}"
            )
        # Last, so that its presence means a finished run.
        files.write_text(run.directory / files.SUMMARY, files.to_json({**record, "precision": self._precision}, 2))
