"""Any model of keras.applications, with the input scaling that its weights expect and a new head."""

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from distamp.data.sources.cache import cache_folder, exclusively
from distamp.errors import DistampError, suggest
from distamp.models.images import image_input


def with_new_head(
    application: Callable[..., keras.Model],
    input_shape: tuple[int, ...],
    num_outputs: int,
    weights: str | None = None,
    freeze: bool | int | str = False,
    dropout: float = 0.0,
    **options: Any,
) -> keras.Model:
    inputs, x = image_input(input_shape)
    if x.shape[-1] == 1:
        x = keras.ops.repeat(x, 3, axis=-1)
    # Keras downloads with no regard for other processes.
    with exclusively(cache_folder("keras")) if weights == "imagenet" else contextlib.nullcontext():
        try:
            published = weights if weights == "imagenet" else None
            body = application(include_top=False, weights=published, input_shape=x.shape[1:], pooling="avg", **options)
        except (ValueError, TypeError) as error:
            raise DistampError(f"model: {application.__name__} cannot be built: {error}") from None
    if weights and not published:
        _load(body, Path(weights).expanduser(), lambda: application(weights=None, **options))
    for layer in body.layers[: _frozen_count(body, freeze)]:
        layer.trainable = False
    preprocess = inspect.getmodule(application).preprocess_input  # type: ignore[union-attr]
    features = keras.layers.Dropout(dropout)(body(preprocess(x * 255)))
    return keras.Model(inputs, keras.layers.Dense(num_outputs)(features), name=body.name)


def _load(body: keras.Model, path: Path, build_with_top: Callable[[], keras.Model]) -> None:
    try:
        try:
            body.load_weights(path)
        except ValueError:  # Keras publishes each model's weights both with and without the ImageNet head
            whole = build_with_top()
            whole.load_weights(path)
            body.set_weights(whole.get_weights()[: len(body.weights)])
    except (OSError, ValueError) as error:
        raise DistampError(f"model.weights: cannot load {path} into {body.name}: {error!s:.400}") from None


def _frozen_count(body: keras.Model, freeze: bool | int | str) -> int:
    names = [layer.name for layer in body.layers]
    if isinstance(freeze, bool):
        return len(names) * freeze
    if isinstance(freeze, int):
        return freeze
    if freeze not in names:
        raise DistampError(f"model.freeze: {body.name} has no layer {freeze}; {suggest(freeze, names)}")
    return names.index(freeze) + 1
