"""Brings back a run's model, with the weights of one of its checkpoints and some inputs to try it on."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from distamp import run_directory as files
from distamp.cluster.collectives import HOST
from distamp.config import load_config
from distamp.config.schema import is_application
from distamp.data import load_data
from distamp.data.pipeline import Feed, Shard
from distamp.data.source import Spec
from distamp.errors import DistampError
from distamp.models import build_model
from distamp.run import checkpoint_files
from distamp.run.weights import load_from
from distamp.structure import map_leaves

EXAMPLES = 16


class TrainedModel:
    def __init__(self, run_dir: Path, weights: str | None, overrides: Sequence[str]) -> None:
        if not (run_dir / files.CONFIG).exists():
            raise DistampError(f"{run_dir} has no {files.CONFIG}; name a run directory")
        self.config = load_config(run_dir / files.CONFIG, overrides, kind=None)
        if weights == "ema" and not self.config.train.ema:
            raise DistampError(f"the run in {run_dir} kept no average of its weights; train.ema turns that on")
        folder = run_dir / files.CHECKPOINTS
        if weights == "best" and not (folder / checkpoint_files.BEST).exists():
            raise DistampError(f"the run in {run_dir} has no best checkpoint yet; use --weights last")
        is_best = weights == "best"
        snapshot = (
            checkpoint_files.read(folder / checkpoint_files.BEST) if is_best else checkpoint_files.read_newest(folder)
        )
        if snapshot is None:
            raise DistampError(f"the run in {run_dir} has no checkpoint yet")

        self._find_inputs(run_dir)
        self.model = self.build("float32")
        # A run with an average is scored by it, so its best is one of the average too.
        is_averaged = bool(self.config.train.ema) and weights != "last"
        load_from(snapshot, self.model, averaged=is_averaged)
        self.origin = f"the {'averaged weights' if is_averaged else 'weights'} of step {snapshot.progress.step}"

    def build(self, policy: str) -> keras.Model:
        keras.config.set_dtype_policy(policy)
        config = self.config.model
        return build_model(config.model_copy(update={"weights": None}) if is_application(config.name) else config, self)

    def _find_inputs(self, run_dir: Path) -> None:
        stored = json.loads((run_dir / files.INPUTS).read_text()) if (run_dir / files.INPUTS).exists() else None
        try:
            data = load_data(self.config.data, self.config.task)
        except DistampError as error:
            if not stored:
                raise
            self._take_description(stored)
            self.inputs = map_leaves(self._made_up, self.input_specs)
            self.inputs_origin = f"random inputs, since the data is not here ({error})"
            return
        self._take_description(stored or data.describe())
        batch, is_real = next(iter(Feed(data, self.config.data.augment, Shard(0, 1, EXAMPLES), HOST).evaluation()))
        self.inputs, self.inputs_origin = map_leaves(lambda x: x.numpy()[is_real], batch.inputs), "test examples"

    def _take_description(self, description: dict[str, Any]) -> None:
        self.class_names, self.num_outputs = description["class_names"], _with_tuples(description["num_outputs"])
        types = _with_tuples(description["input_dtype"])
        self.input_specs = map_leaves(
            lambda dtype, shape: Spec(tuple(shape), np.dtype(dtype)), types, description["input_shape"]
        )

    def _made_up(self, spec: Spec) -> Any:
        highest = 256 if spec.dtype == np.uint8 else 1 if spec.dtype.kind == "f" else 2
        return (
            np.random.RandomState(0)
            .uniform(0, highest, (EXAMPLES, *(size or 16 for size in spec.shape)))
            .astype(spec.dtype)
        )


def _with_tuples(value: Any) -> Any:
    """JSON has made lists of them."""
    if isinstance(value, dict):
        return {key: _with_tuples(each) for key, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
