"""Checks arrays of inputs and class labels, in the forms that people store them, and makes a data set."""

from typing import NamedTuple

import numpy as np

from distamp.data.source import Array, ArraySource, DataSet
from distamp.errors import DistampError

MOST_INFERRED_CLASSES = 100_000  # a larger label is far more likely an id than a class


class Stored(NamedTuple):
    array: Array
    origin: str  # the file, and the key in it


def labelled_data_set(train: tuple[Stored, Stored], test: tuple[Stored, Stored], classes: int | None) -> DataSet:
    train_source, test_source = _source(*train), _source(*test)
    form, test_form = (f"{s.inputs.dtype} of shape {s.inputs.shape[1:]}" for s in (train_source, test_source))
    if form != test_form:
        raise DistampError(f"{test[0].origin} holds examples in {test_form}, but the training set in {form}")

    if classes:
        reason = f"data.classes is {classes}"
    else:
        one_hot_width = train[1].array.size // len(train_source)
        classes = min(max(int(train_source.targets.max()) + 1, one_hot_width), MOST_INFERRED_CLASSES)
        reason = "if there are more classes, set data.classes"
    for source, stored in ((train_source, train[1]), (test_source, test[1])):
        outside = np.flatnonzero((source.targets < 0) | (source.targets >= classes))
        if outside.size:
            raise DistampError(
                f"{stored.origin} has the label {source.targets[outside[0]]} at index {outside[0]}, "
                f"outside the class range 0 to {classes - 1}; {reason}"
            )
    if classes < 2:
        raise DistampError(f"{train[1].origin} has one class only; there is nothing to tell apart")
    return DataSet(train_source, test_source, classes)


def _source(inputs: Stored, labels: Stored) -> ArraySource:
    for array, origin in (inputs, labels):
        if array.dtype.kind not in "buif":
            raise DistampError(f"{origin} should hold numbers, not {array.dtype}")
        if array.ndim == 0 or array.size == 0:
            raise DistampError(f"{origin} holds no examples")
    if len(inputs.array) != len(labels.array):
        raise DistampError(
            f"{labels.origin} has {len(labels.array)} labels, but {inputs.origin} {len(inputs.array)} examples"
        )
    return ArraySource(_inputs(inputs.array), _labels(*labels))


def _inputs(array: Array) -> Array:
    if array.ndim == 1 or (array.ndim == 3 and array.dtype == np.uint8):
        array = array[..., np.newaxis]  # a single feature, or greyscale images
    dtype = np.uint8 if array.dtype == np.uint8 else np.int64 if array.dtype.kind in "ui" else np.float32
    return np.ascontiguousarray(array, dtype)


def _labels(array: Array, origin: str) -> Array:
    rows = array.reshape(len(array), -1)
    if rows.shape[1] > 1:
        if not (np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all()):
            raise DistampError(f"{origin} has shape {array.shape}, so it should be one-hot, but is not")
        return rows.argmax(axis=1)
    with np.errstate(invalid="ignore"):
        labels = rows[:, 0].astype(np.int64)
    broken = np.flatnonzero(labels != rows[:, 0])
    if broken.size:
        raise DistampError(f"{origin} has the label {rows[broken[0], 0]} at index {broken[0]}, which is no class")
    return labels
