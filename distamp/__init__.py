"""Data-parallel, mixed-precision training on TensorFlow, Keras 3 and Horovod."""

import os
import pkgutil
from typing import TYPE_CHECKING, Any

# TensorFlow and Keras read these once, as they are imported. The user's own settings win.
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # errors only

# Imported on first use, so that reading a config does not wait for TensorFlow.
_PUBLIC = {
    # For train.py.
    "main": "entry",
    "Config": "config.schema",
    "Section": "config.fields",
    "Run": "run.run",
    "Batch": "batch",
    "load_data": "data",
    "augment": "data.augment",
    "build_model": "models",
    "build_task": "tasks",
    "build_optimizer": "step.optimizers",
    "TrainStep": "step.train_step",
    "mean": "step.means",
    # For a program with its own loop or `fit`. Importing `library.fit` is what makes Keras's `fit` serve all ranks.
    "init": "library",
    "set_precision": "step.precision",
    "plan": "library.planning",
    "schedule": "library.planning",
    "shard": "library.sharding",
    "compile": "library.fit",
    "DistributedOptimizer": "library.fit",
    "SaveAndResume": "library.save_and_resume",
    # For a finished run.
    "load_model": "cli.trained_model",
    "DistampError": "errors",
}
__all__ = list(_PUBLIC)

if TYPE_CHECKING:  # those that train.py needs as types
    from distamp.batch import Batch as Batch
    from distamp.config.schema import Config as Config
    from distamp.run.run import Run as Run


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'distamp' has no attribute {name!r}")
    return pkgutil.resolve_name(f"distamp.{_PUBLIC[name]}:{name}")
