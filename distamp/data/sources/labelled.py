"""Checks arrays of class labels or other targets, in the forms that people store them, and makes a data set."""

from collections.abc import Callable, Iterable

import numpy as np

from distamp.data.source import Array, ArraySource, DataSet
from distamp.data.sources.array_inputs import Stored, as_floats, as_inputs, is_channels_first
from distamp.data.sources.shared_arrays import blocks, converted
from distamp.errors import DistampError

MOST_INFERRED_CLASSES = 100_000  # a larger label is far more likely an id than a class


def labelled_data_set(
    train: tuple[Stored, Stored],
    test: tuple[Stored, Stored],
    classes: int | None,
    *,
    pixel_max: float | None = None,
    task: str = "classification",
    ignore_label: int | None = None,
) -> DataSet:
    targets = [_checked_targets(*split) for split in (train, test)]
    inputs = [as_inputs(split[0], pixel_max) for split in (train, test)]
    _require_same_form(inputs, test[0].origin)
    places = _labelled_places(inputs[0], targets[0].array)
    is_imported = ":" in task
    if task == "regression" or (is_imported and not all(_are_classes(y.array, places, ignore_label) for y in targets)):
        if classes:
            raise DistampError(f"{train[1].origin} holds targets that are no classes; remove data.classes")
        outputs = [as_floats(*stored) for stored in targets]
        num_outputs = outputs[0].shape[-1] if outputs[0].ndim > 1 else 1
    else:
        outputs = [_labels(*stored, places) for stored in targets]
        labels = [Stored(array, stored.origin) for array, stored in zip(outputs, targets, strict=True)]
        one_hot_width = targets[0].array.size // outputs[0].size
        num_outputs = _count_classes(labels, classes, one_hot_width, ignore_label)
        if places and inputs[0].ndim == 2:  # Tokens in uint8 would be taken for pixels, and divided by 255.
            inputs = [converted(array, np.int64) for array in inputs]
        elif len(places) == 2 and inputs[0].ndim == 3:
            inputs = [array[..., np.newaxis] for array in inputs]  # greyscale images
    _require_same_form(outputs, test[1].origin)
    train_source, test_source = map(ArraySource, inputs, outputs, strict=True)
    return DataSet(train_source, test_source, num_outputs, test_origin=test[0].origin)


def _checked_targets(inputs: Stored, targets: Stored) -> Stored:
    for array, origin in (inputs, targets):
        if array.dtype.kind not in "buif":
            raise DistampError(f"{origin} should hold numbers, not {array.dtype}")
        if array.ndim == 0 or array.size == 0:
            raise DistampError(f"{origin} holds no examples")
    if len(inputs.array) != len(targets.array):
        raise DistampError(
            f"{targets.origin} has {len(targets.array)} labels, but {inputs.origin} {len(inputs.array)} examples"
        )
    if is_channels_first(inputs.array) and targets.array.shape[2:] == inputs.array.shape[2:]:
        return Stored(np.moveaxis(targets.array, 1, -1), targets.origin)
    return targets


def _require_same_form(splits: list[Array], test_origin: str) -> None:
    form, test_form = (f"{array.dtype} of shape {array.shape[1:]}" for array in splits)
    if form != test_form:
        raise DistampError(f"{test_origin} holds examples in {test_form}, but the training set in {form}")


def _labelled_places(inputs: Array, targets: Array) -> tuple[int, ...]:
    """The shape of one example's labels: that of its pixels or tokens if each has one, and otherwise ()."""
    shape = targets.shape[1:]
    if targets.size == len(targets) or (len(shape) == 1 and _is_one_hot(targets)):
        return ()
    has_no_channels = inputs.ndim == 3 or (inputs.ndim == 2 and inputs.dtype.kind in "ui")
    choices = [inputs.shape[1:], inputs.shape[1:-1]] if has_no_channels else [inputs.shape[1:-1]]
    return next((places for places in choices if places in (shape, shape[:-1])), ())


def _is_one_hot(rows: Array) -> bool:
    return all(((b == 0) | (b == 1)).all() and (np.count_nonzero(b, axis=-1) == 1).all() for b in blocks(rows))


def _are_classes(array: Array, places: tuple[int, ...], ignore_label: int | None) -> bool:
    try:
        labels = _labels(array, "", places)
    except DistampError:
        return False
    return array.dtype.kind != "f" or all(((b >= 0) | (b == ignore_label)).all() for b in blocks(labels))


def _labels(array: Array, origin: str, places: tuple[int, ...]) -> Array:
    if array.shape[1 : 1 + len(places)] != places:
        raise DistampError(f"{origin} has shape {array.shape}, but the training set has {places} labels an example")

    def values_of(block: Array) -> Array:
        rows = block.reshape(len(block), *places, -1)
        if rows.shape[-1] > 1 and not _is_one_hot(rows):
            raise DistampError(
                f"{origin} has shape {array.shape}, so it should be one-hot or have a label for each pixel or token, "
                "but does not; for targets that are no classes, set task.name=regression"
            )
        return rows.argmax(axis=-1) if rows.shape[-1] > 1 else rows[..., 0]

    labels = converted(array, np.int32 if places else np.int64, values_of)
    if labels.size < array.size:  # one-hot, so they are whole numbers
        return labels
    if broken := _first(map(values_of, blocks(array)), lambda values: values.astype(labels.dtype) != values):
        index, value = broken
        hint = "; for targets that are no classes, set task.name=regression" if np.isfinite(value) else ""
        raise DistampError(f"{origin} has the label {value} at index {index}, which is no class{hint}")
    return labels


def _first(parts: Iterable[Array], is_wrong: Callable[[Array], Array]) -> tuple[int, np.generic] | None:
    """The first wrong value in an array's blocks, after the index of its example."""
    start = 0
    for block in parts:
        with np.errstate(invalid="ignore"):
            wrong = is_wrong(block)
        if wrong.any():
            place = np.unravel_index(wrong.argmax(), wrong.shape)
            return start + int(place[0]), block[place]
        start += len(block)
    return None


def _count_classes(splits: list[Stored], classes: int | None, one_hot_width: int, ignore_label: int | None) -> int:
    train, train_origin = splits[0]
    if classes:
        reason = f"data.classes is {classes}"
    else:
        highest = max(int(block.max(initial=0, where=_counted(block, ignore_label))) for block in blocks(train))
        if train.ndim > 1 and highest == 255 and not any(254 in block for block in blocks(train)):
            raise DistampError(
                f"{train_origin} has the label 255 but no 254; if it marks what has no label, set "
                "task.ignore_label=255. Otherwise number the classes from 0 without gaps, or set data.classes"
            )
        classes = min(max(highest + 1, one_hot_width), MOST_INFERRED_CLASSES)
        reason = "if there are more classes, set data.classes"
    for labels, origin in splits:
        if outside := _first(blocks(labels), lambda b: ((b < 0) | (b >= classes)) & _counted(b, ignore_label)):
            index, label = outside
            raise DistampError(
                f"{origin} has the label {label} at index {index}, outside the class range 0 to "
                f"{classes - 1}; {reason}. A label that marks what has none belongs in task.ignore_label"
            )
    if classes < 2:
        raise DistampError(f"{train_origin} has one class only; there is nothing to tell apart")
    return classes


def _counted(labels: Array, ignore_label: int | None) -> Array | bool:
    return True if ignore_label is None else labels != ignore_label
