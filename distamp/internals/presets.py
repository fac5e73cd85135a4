"""Imports KerasHub, whose releases up to 0.32 look for two private names where Keras had them until 3.15."""

import importlib
from typing import Any

from keras.src import backend
from keras.src.backend.common import masking


def import_keras_hub() -> Any:
    for name in ("get_keras_mask", "set_keras_mask"):
        vars(backend).setdefault(name, getattr(masking, name))
    return importlib.import_module("keras_hub")
