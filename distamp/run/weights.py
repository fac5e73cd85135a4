"""Loads a model's weights from another run, for `init_from` and for export."""

from pathlib import Path

import keras

from distamp.errors import DistampError
from distamp.run import checkpoint_files
from distamp.run.checkpoint_files import Snapshot
from distamp.run.state import assign_all
from distamp.run_directory import CHECKPOINTS, SUMMARY, WEIGHTS


def load_weights(model: keras.Model, origin: str, name: str = "model") -> None:
    """From a run directory (its final weights, or else its newest checkpoint), a checkpoint or a weights file."""
    path = Path(origin).expanduser()
    snapshot = None
    if path.is_dir():
        # Without a summary, the final weights are those of a run that has since been made longer.
        final = path / f"{name}{WEIGHTS}"
        if not (final.exists() and (path / SUMMARY).exists()):
            snapshot = checkpoint_files.read_newest(path / CHECKPOINTS)
        if not (snapshot or final.exists()):
            raise DistampError(f"init_from: {path} holds neither {final.name} nor a checkpoint")
        path = final
    elif path.suffix == ".npz":
        snapshot = checkpoint_files.read(path)
    if snapshot:
        load_from(snapshot, model, name)
        return
    try:
        model.load_weights(path)
    except (OSError, ValueError) as error:
        raise DistampError(f"init_from: cannot load {path} into this model: {error!s:.400}") from None


def load_from(snapshot: Snapshot, model: keras.Model, name: str = "model", *, averaged: bool = True) -> None:
    """The weights that were scored, which are the moving average if the run kept one."""
    progress, arrays = snapshot
    variables = {f"{name}/weights/{index}": variable for index, variable in enumerate(model.weights)}
    averages = progress.averages
    if averages is None:  # in format 1, they follow the optimizer's count, in the order of the trained weights
        has_average = progress.config["train"]["ema"] and arrays["optimizer/slots/0"]
        trained = [key for key, variable in variables.items() if variable.trainable and has_average]
        averages = {key: f"optimizer/slots/{index}" for index, key in enumerate(trained, 1)}
    own = [key for key in arrays if key.startswith(f"{name}/weights/")]
    if not own:
        names = sorted({key.partition("/")[0] for key in arrays if "/weights/" in key})
        raise DistampError(f"the run tracked nothing by the name {name}, only {', '.join(names)}")
    assign_all(variables, {key: arrays[averages.get(key, key) if averaged else key] for key in own})
