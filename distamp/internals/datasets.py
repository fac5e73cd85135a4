"""Takes a user's tf.data pipeline apart, so that each rank decodes and augments only its own examples."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.data.util import structure

from distamp.errors import DistampError

_MAPS = ("_MapDataset", "_ParallelMapDataset")
_BATCHES = ("_BatchDataset", "_ParallelBatchDataset")


class Parts(NamedTuple):
    records: tf.data.Dataset  # an element for each example, before the pipeline's last maps
    maps: list[Callable[..., Any]]
    was_shuffled: bool  # by a stage that has been taken off


def take_apart(dataset: tf.data.Dataset) -> Parts:
    """Takes the last maps off, and drops the stages among them that only order, repeat, batch or read ahead."""
    maps: list[Callable[..., Any]] = []
    was_shuffled = False
    while True:
        kind = type(dataset).__name__
        if kind in _MAPS and not _is_batched(dataset):
            maps.insert(0, dataset._map_func._func)
        elif kind in _MAPS:
            return Parts(dataset.unbatch(), maps, was_shuffled)
        elif kind in ("_PaddedBatchDataset", "_GroupByWindowDataset"):
            raise DistampError("distamp pads and batches a tf.data pipeline itself; remove the stage that does")
        elif kind == "_ShuffleDataset":
            was_shuffled = True
        elif kind == "_TensorSliceDataset" and not _is_sparse(dataset):
            specs = tf.nest.map_structure(lambda spec: spec._batch(None), dataset.element_spec)
            arrays = structure.from_compatible_tensor_list(specs, dataset._tensors)
            return Parts(tf.data.Dataset.range(len(dataset)), [functools.partial(gather, arrays), *maps], was_shuffled)
        elif kind not in ("_PrefetchDataset", "_OptionsDataset", *_BATCHES) and not _repeats_for_ever(dataset):
            return Parts(dataset, maps, was_shuffled)
        dataset = dataset._input_dataset


def gather(arrays: Any, indices: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda array: tf.gather(array, indices), arrays)


def stages_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The pipeline itself, and all that it reads from."""
    yield dataset
    for earlier in dataset._inputs():
        yield from stages_of(earlier)


def reshuffles(dataset: tf.data.Dataset) -> bool:
    return any(getattr(stage, "_reshuffle_each_iteration", False) for stage in stages_of(dataset))


def _is_batched(dataset: tf.data.Dataset) -> bool:
    kinds = [type(stage).__name__ for stage in stages_of(dataset)]
    # Above an `unbatch` or a `flat_map`, the elements are whatever that has made them.
    last = next((kind for kind in kinds if "atchDataset" in kind or kind in ("_FlatMapDataset", "_ZipDataset")), "")
    if last == "_PaddedBatchDataset":
        raise DistampError("distamp pads and batches a tf.data pipeline itself; remove the stage that does")
    return last in _BATCHES


def _is_sparse(dataset: tf.data.Dataset) -> bool:
    return any(isinstance(spec, tf.SparseTensorSpec) for spec in tf.nest.flatten(dataset.element_spec))


def _repeats_for_ever(dataset: tf.data.Dataset) -> bool:
    return type(dataset).__name__ == "_RepeatDataset" and int(dataset._count) < 0
