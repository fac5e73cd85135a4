"""The run's scalars as TensorBoard's event files, which are TFRecords. Writing them needs no TensorBoard."""

import time
from typing import Any

from tensorflow.core.util.event_pb2 import Event, SessionLog

from distamp import run_directory as files
from distamp.data.sources.record_format import framed
from distamp.run.run import Run


def scalars_of(group: str, record: dict[str, Any]) -> dict[str, float]:
    numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
    return {f"{group}/{name}": value for name, value in numbers.items() if name not in ("step", "examples")}


class TensorBoard:
    def on_start(self, run: Run) -> None:
        self._path = run.directory / files.TENSORBOARD / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        # This makes TensorBoard forget the steps that a killed run had made beyond its checkpoint.
        self._write(step=run.step + 1, session_log={"status": SessionLog.START})

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        self._write_scalars(run, "train", record)
        self._write_scalars(run, "usage", run.usage)

    def on_eval(self, run: Run, record: dict[str, Any]) -> None:
        self._write_scalars(run, "eval", record["eval"])

    def _write_scalars(self, run: Run, group: str, record: dict[str, Any]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars_of(group, record).items()]
        self._write(step=run.step, summary={"value": values})

    def _write(self, **fields: Any) -> None:
        files.append(self._path, framed(Event(wall_time=time.time(), **fields).SerializeToString()))
