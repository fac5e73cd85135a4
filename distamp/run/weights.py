"""Loads a model's weights from another run, for `init_from` and for export."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import numpy as np

from distamp.config.schema import InitFrom
from distamp.errors import DistampError
from distamp.internals.heads import head_of
from distamp.internals.layers import Variable, name_of
from distamp.run import checkpoint_files
from distamp.run.checkpoint_files import Snapshot
from distamp.run.deferred import Stored
from distamp.run_directory import CHECKPOINTS, SUMMARY, WEIGHTS


def load_weights(model: keras.Model, origin: str | InitFrom, name: str = "model") -> None:
    """From a run directory (its final weights, or else its newest checkpoint), a checkpoint or a weights file."""
    origin = InitFrom(path=origin) if isinstance(origin, str) else origin
    path, left_out = Path(origin.path).expanduser(), head_of(model) if origin.head == "new" else []
    if left_out and all(any(v is w for layer in left_out for w in layer.weights) for v in model.weights):
        raise DistampError("init_from: the model's last layer has all of its weights, so head: new leaves none to load")
    hint = "" if left_out else "; if only the last layer differs, use init_from={path: ..., head: new}"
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
        try:
            return load_from(snapshot, model, name, left_out=left_out)
        except DistampError as error:
            raise DistampError(f"init_from: {error}{hint}") from None
    # A weights file has LoRA's adapters merged in. Keras then zeroes both factors, which could never learn again.
    first_factors = [(v, v.numpy()) for v in model.weights if re.fullmatch(r"lora_\w+_a", v.name)]
    try:
        model.load_weights(path, **{"objects_to_skip": left_out} if left_out else {})
    except (OSError, ValueError) as error:
        raise DistampError(f"init_from: cannot load {path} into this model: {error!s:.400}{hint}") from None
    for variable, value in first_factors:
        variable.assign(value)


def load_from(
    snapshot: Snapshot,
    model: keras.Model,
    name: str = "model",
    *,
    averaged: bool = True,
    left_out: Sequence[keras.Layer] = (),
) -> None:
    """The weights that were scored, which are the moving average if the run kept one."""
    progress, arrays = snapshot
    variables = {f"{name}/weights/{index}": variable for index, variable in enumerate(model.weights)}
    averages = progress.averages
    if averages is None:  # in format 1, they follow the optimizer's count, in the order of the trained weights
        has_average = progress.config["train"]["ema"] and np.asarray(arrays["optimizer/slots/0"])
        trained = [key for key, variable in variables.items() if variable.trainable and has_average]
        averages = {key: f"optimizer/slots/{index}" for index, key in enumerate(trained, 1)}
    own = [key for key in arrays if key.startswith(f"{name}/weights/")]
    if not own:
        names = sorted({key.partition("/")[0] for key in arrays if "/weights/" in key})
        raise DistampError(f"the run tracked nothing by the name {name}, only {', '.join(names)}")
    stored = {key: arrays[averages.get(key, key) if averaged else key] for key in own}
    new = {id(variable) for layer in left_out for variable in layer.weights}
    assign_all(variables, stored | {key: v.numpy() for key, v in variables.items() if id(v) in new})


def assign_all(
    variables: Mapping[str, Variable], arrays: Mapping[str, Stored], sharded: Mapping[str, tuple[int, ...]] = {}
) -> None:
    """Those that are `sharded` are only checked, against these shapes."""
    for key in [*variables, *arrays]:
        needed, stored = (tuple(each[key].shape) if key in each else "absent" for each in (variables, arrays))
        needed = sharded.get(key, needed)
        if needed != stored:
            name = f"{key} ({name_of(variables[key])})" if key in variables else key
            raise DistampError(
                f"the model or optimizer has changed: {name} is {needed}, and {stored} in the checkpoint"
            )
    for key, variable in variables.items():
        if key not in sharded:
            variable.assign(np.asarray(arrays[key]))
