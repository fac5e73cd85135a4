"""Data-parallel, mixed-precision training on TensorFlow, Keras 3 and Horovod."""

import os
import pkgutil
from typing import Any

# TensorFlow and Keras read these once, as they are imported. The user's own settings win.
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # errors only

# Imported on first use, so that reading a config does not wait for TensorFlow.
_PUBLIC = {
    "init": "cluster.launch",
    "set_precision": "precision.modes",
    "plan": "library.planning",
    "schedule": "library.planning",
    "shard": "library.sharding",
    "compile": "library.fitting",
    "DistributedOptimizer": "optim.distributed",
    "TrainStep": "training.step",
    "DistampError": "errors",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'distamp' has no attribute {name!r}")
    return pkgutil.resolve_name(f"distamp.{_PUBLIC[name]}:{name}")
