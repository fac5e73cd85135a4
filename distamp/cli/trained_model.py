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
from distamp.data.pipeline import Feed, Share
from distamp.data.source import Array
from distamp.errors import DistampError
from distamp.models import build_model
from distamp.optim.optimizers import build_optimizer
from distamp.training import checkpoint_files, state

EXAMPLES = 16


class TrainedModel:
    def __init__(self, run_dir: Path, weights: str | None, overrides: Sequence[str]) -> None:
        if not (run_dir / files.CONFIG).exists():
            raise DistampError(f"{run_dir} has no {files.CONFIG}; name a run directory")
        self.config = load_config(run_dir / files.CONFIG, overrides)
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

        self.facts, self.inputs, self.inputs_origin = self._find_inputs(run_dir)
        self.model = self.build("float32")
        # A run with an average is scored by it, so its best is one of the average too.
        is_averaged = bool(self.config.train.ema) and weights != "last"
        any_schedule = keras.optimizers.schedules.CosineDecay(1.0, 1)  # a plain rate would be one more variable
        optimizer = build_optimizer(self.config.optimizer, any_schedule, self.config.train.ema) if is_averaged else None
        state.load_from(snapshot, self.model, averaged_by=optimizer)
        self.origin = f"the {'averaged ' * is_averaged}weights of step {snapshot.progress.step}"

    def build(self, policy: str) -> keras.Model:
        keras.config.set_dtype_policy(policy)
        config = self.config.model
        config = config.model_copy(update={"weights": None}) if is_application(config.name) else config
        return build_model(config, tuple(self.facts["input_shape"]), self.facts["num_outputs"])

    def _find_inputs(self, run_dir: Path) -> tuple[dict[str, Any], Array, str]:
        stored = json.loads((run_dir / files.INPUTS).read_text()) if (run_dir / files.INPUTS).exists() else None
        try:
            data = load_data(self.config.data)
        except DistampError as error:
            if not stored:
                raise
            shape, dtype = (EXAMPLES, *stored["input_shape"]), np.dtype(stored["input_dtype"])
            highest = 256 if dtype == np.uint8 else 1 if dtype.kind == "f" else stored["num_outputs"]
            inputs = np.random.RandomState(0).uniform(0, highest, shape).astype(dtype)
            return stored, inputs, f"random inputs, since the data is not here ({error})"
        feed = Feed(data, self.config.data.augment, Share(0, 1, EXAMPLES), HOST)
        inputs, _, is_real = (part.numpy() for part in next(iter(feed.evaluation())))
        return stored or data.describe(), inputs[is_real], "test examples"
