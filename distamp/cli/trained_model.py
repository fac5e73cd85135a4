"""Brings back a run's model with its weights, in one process and without Horovod."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from distamp import run_directory as files
from distamp.config import load_config
from distamp.data import DataSet, load_data
from distamp.data.source import Spec
from distamp.errors import DistampError
from distamp.models import build_model
from distamp.run import checkpoint_files
from distamp.run.weights import load_from, load_weights
from distamp.structure import map_leaves


def load_model(run_dir: str | Path, weights: str | None = None, overrides: Sequence[str] = ()) -> keras.Model:
    """The run's model as its builder makes it, in fp32. It needs none of the run's data.

    Args:
        weights: "last", "best" or "ema". By default the average if the run keeps one, and otherwise the last.
        overrides: of the run's config, such as "model.preset=..." for a folder that has moved.
    """
    return TrainedModel(Path(run_dir).expanduser(), weights, overrides).model


class TrainedModel:
    def __init__(self, run_dir: Path, weights: str | None, overrides: Sequence[str]) -> None:
        if not (run_dir / files.CONFIG).exists():
            raise DistampError(f"{run_dir} has no {files.CONFIG}; name a run directory of train.py")
        self.config = load_config(run_dir / files.CONFIG, overrides, kind=None)
        if weights not in (None, "last", "best", "ema"):
            raise DistampError(f'weights should be "last", "best" or "ema", not {weights!r}')
        if weights == "ema" and not self.config.train.ema:
            raise DistampError(f"the run in {run_dir} kept no average of its weights; train.ema turns that on")
        folder, final = run_dir / files.CHECKPOINTS, run_dir / f"model{files.WEIGHTS}"
        if weights == "best" and not (folder / checkpoint_files.BEST).exists():
            raise DistampError(f"the run in {run_dir} has no best checkpoint yet; use --weights last")
        is_best = weights == "best"
        snapshot = (
            checkpoint_files.read(folder / checkpoint_files.BEST) if is_best else checkpoint_files.read_newest(folder)
        )
        if snapshot is None and (weights or not final.exists()):
            raise DistampError(f"the run in {run_dir} has no checkpoint yet")

        stored = run_dir / files.INPUTS
        self._take_description(json.loads(stored.read_text()) if stored.exists() else self.data.describe())
        self.model = self.build("float32")
        if snapshot is None:  # people delete the checkpoints of a finished run
            load_weights(self.model, str(final))
            self.origin = "the final weights"
            return
        # A run with an average is scored by it, so its best is one of the average too.
        is_averaged = bool(self.config.train.ema) and weights != "last"
        load_from(snapshot, self.model, averaged=is_averaged)
        self.origin = f"the {'averaged weights' if is_averaged else 'weights'} of step {snapshot.progress.step}"

    def build(self, policy: str) -> keras.Model:
        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy(policy)
        try:
            return build_model(self.config.model, self, pretrained=False)
        finally:
            keras.config.set_dtype_policy(before)

    @functools.cached_property
    def data(self) -> DataSet:
        return load_data(self.config.data, self.config.task)

    @property
    def image_side(self) -> int | None:
        """Of its one input, if that is a square grey or colour image."""
        spec = self.input_specs
        is_image = isinstance(spec, Spec) and spec.dtype == np.uint8 and spec.shape[2:] in ((), (1,), (3,))
        return spec.shape[0] if is_image and len(spec.shape) > 1 and spec.shape[0] == spec.shape[1] else None

    def _take_description(self, description: dict[str, Any]) -> None:
        self.class_names, self.num_outputs = description["class_names"], _with_tuples(description["num_outputs"])
        types = _with_tuples(description["input_dtype"])
        self.input_specs = map_leaves(_spec, types, description["input_shape"])


def _spec(dtype: str, shape: Sequence[int | None]) -> Spec:
    """NumPy cannot read back the names that it gives to strings of a fixed width."""
    return Spec(tuple(shape), np.dtype(object if dtype.startswith(("str", "bytes")) else dtype))


def _with_tuples(value: Any) -> Any:
    """JSON has made lists of them."""
    if isinstance(value, dict):
        return {key: _with_tuples(each) for key, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
