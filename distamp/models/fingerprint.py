"""Tells whether a model is still the one that a run began with, though its weights have the same shapes."""

import json
import weakref
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distamp.internals.layers import all_layers
from distamp.internals.randomness import Stream

# These say nothing of what a trained model computes, or may change in a resume.
_INCIDENTAL = ("name", "dtype", "trainable", "seed", "initializer", "synchronized", "quantization_config")
_VALUES_KEPT = 64
_TOLERANCES = {"float32": 2e-3}  # as shares of the largest output; other hardware rounds otherwise
_HALF_TOLERANCE = 5e-2
_inputs: weakref.WeakKeyDictionary[keras.Model, Any] = weakref.WeakKeyDictionary()


def note_inputs(model: keras.Model, inputs: Any) -> None:
    """Symbolic inputs to try the model on, or None for a built-in one, whose code needs no watching."""
    _inputs[model] = inputs


def fingerprint(model: keras.Model) -> dict[str, Any]:
    """Of a model as it is built: its stock layers' settings, and what its first weights make of a fixed input."""
    inputs = _inputs.get(model, getattr(model, "input", None) if isinstance(model, keras.Function) else None)
    if model in _inputs and inputs is None:
        return {}
    stock = [layer for layer in all_layers([model]) if type(layer).__module__.startswith("keras.src.layers")]
    weights = 0
    for variable in model.weights:
        weights = zlib.crc32(variable.numpy().tobytes(), weights)
    return {
        "layers": [
            [type(layer).__name__, _settings(layer)]
            for layer in stock
            if not isinstance(layer, keras.layers.InputLayer)
        ],
        "basis": [weights, sorted({layer.compute_dtype for layer in all_layers([model])})],
        "outputs": _outputs(model, inputs) if inputs is not None else [],
    }


def change_between(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    if not (saved and now):
        return None
    for (old_kind, old), (kind, new) in zip(saved["layers"], now["layers"], strict=False):
        if old_kind != kind:
            return f"a {old_kind} layer is now a {kind}"
        for key in (key for key in old if old[key] != new.get(key, old[key])):
            return f"the {key} of a {kind} layer was {old[key]} and is now {new[key]}"
    if len(saved["layers"]) != len(now["layers"]):
        return f"it had {len(saved['layers'])} layers of Keras's, and now has {len(now['layers'])}"
    if saved["basis"] == now["basis"] and saved["outputs"] and len(saved["outputs"]) == len(now["outputs"]):
        old, new = np.array(saved["outputs"]), np.array(now["outputs"])
        tolerance = max(_TOLERANCES.get(dtype, _HALF_TOLERANCE) for dtype in now["basis"][1])
        if np.abs(old - new).max() > tolerance * np.abs(old).max():
            return "with the same first weights, it gives other outputs"
    return None


def _settings(layer: keras.Layer) -> dict[str, Any]:
    try:
        config = layer.get_config()
    except NotImplementedError, TypeError, ValueError:
        return {}
    plain = str | int | float | bool | tuple | None
    kept = {key: value for key, value in config.items() if isinstance(value, plain) and not key.endswith(_INCIDENTAL)}
    return dict(json.loads(json.dumps(kept, default=lambda value: None)))


def _outputs(model: keras.Model, inputs: Any) -> list[float]:
    random = np.random.RandomState(0)

    def made_up(symbolic: keras.KerasTensor) -> tf.Tensor:
        values = random.normal(0.5, 1, [2, *(size or 16 for size in symbolic.shape[1:])])
        return tf.cast(values if "float" in symbolic.dtype else values > 0, symbolic.dtype)

    kept = [variable.value.read_value() for variable in model.non_trainable_weights]
    try:
        with Stream(0, int):
            outputs = tf.nest.flatten(model(keras.tree.map_structure(made_up, inputs), training=False))
        flat = np.concatenate([np.asarray(each, np.float64).ravel()[:_VALUES_KEPT] for each in outputs])
    except Exception:  # a model may refuse made-up inputs, such as for text
        return []
    finally:
        for variable, value in zip(model.non_trainable_weights, kept, strict=True):
            variable.value.assign(value)
    return list(np.nan_to_num(flat).tolist())
