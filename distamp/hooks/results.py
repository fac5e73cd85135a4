"""Writes the run directory as the run goes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras

from distamp import run_directory as files
from distamp.config import yaml_dialect
from distamp.errors import DistampError
from distamp.internals.layers import all_layers, save_weights
from distamp.run.evaluation import averaged_weights
from distamp.run.run import Run


class Results:
    def on_start(self, run: Run) -> None:
        directory = run.directory
        if not run.is_over and (directory / files.SUMMARY).exists():  # a finished run goes on for longer
            for path in [directory / f"{name}{files.WEIGHTS}" for name in run.models]:
                if path.exists():
                    path.rename(path.with_name(f"step-{run.step}-{path.name}"))
            (directory / files.SUMMARY).unlink()
        files.write_config(directory, yaml_dialect.dump(run.progress.config | {"run_dir": str(directory)}))
        files.write_text(directory / files.INPUTS, files.to_json(run.data.describe(), 2))
        files.keep_records(directory / files.METRICS, lambda record: _is_past(record, run))

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        files.append(run.directory / files.METRICS, files.to_json(record).encode())

    on_eval = on_log

    def on_stop(self, run: Run, record: dict[str, Any]) -> None:
        files.note_stop(run.directory, record)

    def on_end(self, run: Run, record: dict[str, Any]) -> None:
        had_finished = (run.directory / files.SUMMARY).exists()
        with averaged_weights(run.optimizers):
            for name, model in run.trained_models.items():
                path = run.directory / f"{name}{files.WEIGHTS}"
                if not (had_finished and path.exists()):
                    with files.atomically(path) as scratch, _adapters_in_fp32(model):
                        save_weights(model, scratch)
        if not math.isfinite(record["eval"].get("loss", 0)):
            raise DistampError(
                "the final evaluation's loss is NaN or inf; look for NaN in the test data, or lower the "
                f"learning rate. The weights are in {run.directory}"
            )
        if not had_finished:  # last, so that its presence means a finished run
            summary = {**record, "precision": run.precision.mode}
            files.write_text(run.directory / files.SUMMARY, files.to_json(summary, 2))


class AveragesForResults:
    """On the other ranks, which hold part of a sharded optimizer's average."""

    def on_end(self, run: Run, record: dict[str, Any]) -> None:
        with averaged_weights([optimizer for optimizer in run.optimizers if optimizer.shards]):
            pass


@contextlib.contextmanager
def _adapters_in_fp32(model: keras.Model) -> Iterator[None]:
    """Keras saves a kernel with its LoRA adapter merged in, and would round the sum to the compute type."""
    with contextlib.ExitStack() as stack:
        for layer in all_layers([model]):
            if getattr(layer, "lora_enabled", False) and layer.quantization_mode is None:
                stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = "float32"
        yield


def _is_past(record: dict[str, Any], run: Run) -> bool:
    """False for a line that the resumed run will write again."""
    is_due_again = ("eval" if "eval" in record else "log") in run.progress.due
    return bool(record["step"] < run.step or (record["step"] == run.step and not is_due_again))
