"""What Keras keeps private about layers and their variables."""

import contextlib
import gc
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import set_keras_mask
from keras.src.saving import saving_lib

__all__ = ["set_keras_mask"]

type Variable = keras.Variable | tf.Variable


def tf_variable(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def view_of(variable: Variable) -> np.ndarray:
    """Its value, to be read and not kept. On the CPU that is no copy."""
    return np.asarray(tf_variable(variable).read_value()._numpy())


def name_of(variable: Variable) -> str:
    return str(getattr(variable, "path", variable.name))


def unique(things: Iterable[Any]) -> list[Any]:
    return list({id(thing): thing for thing in things}.values())


def all_layers(things: Iterable[object]) -> list[keras.Layer]:
    """The layers in these models. Other things, such as single variables, have none."""
    return unique(layer for thing in things if isinstance(thing, keras.Layer) for layer in thing._flatten_layers())


def variables_of(thing: Any) -> list[Variable]:
    """Of a model, a metric, a tf.Module or a single variable."""
    if isinstance(thing, keras.Variable | tf.Variable):
        return [thing]
    return list(thing.weights if isinstance(thing, keras.Layer) else getattr(thing, "variables", []))


def state_of(layer: keras.Layer) -> list[keras.Variable]:
    """Its own weights that no optimizer trains, such as batch norm's statistics."""
    return list(layer._non_trainable_variables)


def find_owners(variables: Sequence[Variable]) -> list[keras.Layer]:
    """The layers and models that train only these variables, in an order that all ranks share.

    Keras hands an optimizer nothing but variables, and they do not lead back to their layers. Without
    this search, frozen weights and batch norm statistics would differ between ranks unnoticed.
    """
    position = {id(tf_variable(variable)): index for index, variable in enumerate(variables)}
    gc.collect()
    found = []
    for layer in [thing for thing in gc.get_objects() if issubclass(type(thing), keras.Layer)]:
        positions = [position.get(id(tf_variable(v)), -1) for v in layer.trainable_weights]
        if positions and min(positions) >= 0:
            found.append((min(positions), -len(layer.variables), layer))
    return [layer for *_, layer in sorted(found, key=lambda entry: entry[:2])]


def metric_options(metric: keras.Metric) -> dict[str, Any]:
    """Its config, which for some metrics leaves out how they read their arguments."""
    known = {**vars(metric), **getattr(metric, "_fn_kwargs", {})}
    hidden = {
        key.lstrip("_"): value for key, value in known.items() if key.endswith(("from_logits", "_y_pred", "_y_true"))
    }
    return {**hidden, **metric.get_config()}


def trainable_flags(things: Sequence[object]) -> list[bool]:
    return [bool(each.trainable) for each in _freezable(things)]


def set_trainable_flags(things: Sequence[object], flags: Sequence[bool]) -> None:
    # An outer layer passes its flag on to what it holds, and comes before it in this order.
    for each, flag in zip(_freezable(things), flags, strict=True):
        if each.trainable != flag:
            each.trainable = flag


def _freezable(things: Sequence[object]) -> list[Any]:
    return [*all_layers(things), *(variable for thing in things for variable in variables_of(thing))]


class TrainableChanges:
    """Counts each `trainable = ...` in the process, so that a step need not look at all layers in every call."""

    count = 0


def _count_changes(kind: type[Any]) -> None:
    stock = kind.trainable

    def set_trainable(self: object, value: bool) -> None:
        TrainableChanges.count += 1
        stock.fset(self, value)

    kind.trainable = stock.setter(set_trainable)


_count_changes(keras.Layer)
_count_changes(keras.Variable)


class PenaltyReads:
    """Counts each `layer.losses` in the process, which tells whether a loss function has added them itself."""

    count = 0


def _count_reads(stock: Any) -> property:
    def losses(layer: keras.Layer) -> Any:
        PenaltyReads.count += 1
        return stock.fget(layer)

    return property(losses, doc=stock.__doc__)


keras.Layer.losses = _count_reads(keras.Layer.losses)


def save_weights(model: keras.Model, path: Path) -> None:
    """Writes what `model.save_weights` does, but raises OSError for a full disk."""
    with _HidingErrors(path, "w+") as file:
        try:
            store = saving_lib.H5IOStore(io.BytesIO(), mode="w")  # it takes no other kind of file
            store.h5_file = h5py.File(file, "w")
            saving_lib._save_state(model, store, assets_store=None, inner_path="", visited_saveables=set())
            store.h5_file.close()
        finally:
            if file.error:
                raise file.error


class _HidingErrors(io.FileIO):
    """HDF5 crashes the process when a write fails, so it must not learn of that."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        with self._noting_errors():
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._noting_errors():
            super().truncate(size)
        return size or 0

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error
