"""A user's own tf.data pipeline. Every rank reads all of its records, and decodes and augments only its own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from distamp.cluster.devices import HOST
from distamp.data.padding import varies
from distamp.data.source import SAMPLE_SIZE, Spec
from distamp.errors import DistampError
from distamp.internals import datasets
from distamp.internals.graphs import with_autograph
from distamp.internals.randomness import Stream
from distamp.structure import leaves, map_leaves

SHUFFLE_BYTES = 2**30  # a pipeline whose records fit into this is shuffled whole
_OVERHEAD_BYTES = 200  # of each tensor in a shuffle buffer


class UserPipeline:
    def __init__(self, dataset: tf.data.Dataset, transform: Callable[..., Any] | None = None) -> None:
        self.dataset = dataset
        with tf.device(HOST):
            self.records, maps, self.was_shuffled = datasets.take_apart(dataset)
            self._maps = [*maps, transform] if transform else maps
            self._count = _count(self.records)
        # Arrays in memory, from which a whole batch can be fetched at once by its indices.
        self.gather: Any = maps[0] if maps and getattr(maps[0], "func", None) is datasets.gather else None
        self.is_plain = (
            self.gather is not None and len(self._maps) == 1 and not varies(self._examples(self.records).element_spec)
        )

    @classmethod
    def of_examples(cls, dataset: tf.data.Dataset) -> UserPipeline:
        if not (isinstance(dataset.element_spec, tuple) and len(dataset.element_spec) in (2, 3)):
            raise DistampError(
                "data.name: a pipeline should give (inputs, targets) or (inputs, targets, weights), "
                f"not {dataset.element_spec!r:.120}"
            )
        return cls(dataset)

    def __len__(self) -> int:
        return self._count

    def example(self, record: Any, key: object, position: tf.Tensor, *, is_shaped: bool = True) -> Any:
        """For a `map`. Its random draws follow from `key` and `position`."""
        with Stream(key, lambda: position):
            for function in self._maps:
                result = with_autograph(function)(*record if type(record) is tuple else (record,))
                record = tf.nest.map_structure(_as_tensor, _with_tuples(result))
        example = map_leaves(_dense, _with_tuples(record))
        if not is_shaped:
            return example
        return map_leaves(lambda tensor, spec: tf.ensure_shape(tensor, spec.shape), example, self.specs)

    @functools.cached_property
    def sample(self) -> Any:
        """In the structure of an example, lists of some examples' arrays."""
        return self._sample_of(self.records.take(SAMPLE_SIZE))

    @functools.cached_property
    def specs(self) -> Any:
        known = self._examples(self.records).element_spec
        if all(spec.shape.is_fully_defined() for spec in leaves(known)):
            return map_leaves(lambda spec: Spec(tuple(spec.shape), np.dtype(spec.dtype.as_numpy_dtype)), known)
        return map_leaves(lambda first, spread: Spec.of(*first, *spread), self.sample, self._spread_sample)

    def shuffle_buffer(self, parts: int = 1) -> int:
        """For one of `parts` equal shares of the records."""
        first = [tensor for record in self.records.take(SAMPLE_SIZE) for tensor in tf.nest.flatten(record, True)]
        total = sum(len(tf.io.serialize_tensor(tensor).numpy()) + _OVERHEAD_BYTES for tensor in first)
        fitting, needed = SHUFFLE_BYTES * min(self._count, SAMPLE_SIZE) // total, -(-self._count // parts)
        if fitting < needed and not self.gather and self._is_sorted_by_label():
            raise DistampError(
                f"the pipeline is sorted by its labels, and only {fitting:,} of {needed:,} records fit into a shuffle "
                "buffer; store them in a random order, or start the pipeline from file names and load them in a map"
            )
        return needed if self.gather else max(min(fitting, needed), 1)

    def in_its_order(self) -> tf.data.Dataset:
        """The examples in the order in which the user's own pipeline gives them."""
        return self.dataset if self.was_shuffled else self._examples(self.records)

    def first_bad_example(self) -> int | None:
        def is_bad(index: tf.Tensor, example: Any) -> tf.Tensor:
            floats = [part for part in leaves(example) if part.dtype.is_floating]
            return tf.reduce_any([False, *(~tf.reduce_all(tf.math.is_finite(part)) for part in floats)])

        bad = self._examples(self.records).enumerate().filter(tf.autograph.experimental.do_not_convert(is_bad))
        return next((int(index) for index, _ in bad.take(1)), None)

    def skip_epochs(self, epochs: int) -> None:
        """A shuffle further up gives another order each time that it starts, and so must start as often as before."""
        for _ in range(epochs if datasets.reshuffles(self.records) else 0):
            next(iter(self.records))

    def require_apart_from(self, other: object) -> None:
        if isinstance(other, UserPipeline) and other.dataset is not self.dataset:
            own = {id(stage) for stage in datasets.stages_of(self.records)}
            if any(id(stage) in own and datasets.reshuffles(stage) for stage in datasets.stages_of(other.records)):
                raise DistampError(
                    "data.name: both splits come from one shuffle, which deals them other examples in each epoch; "
                    "pass reshuffle_each_iteration=False to it"
                )

    @functools.cached_property
    def _spread_sample(self) -> Any:
        return self._sample_of(self.records.shard(max(self._count // SAMPLE_SIZE, 1), 0).take(2 * SAMPLE_SIZE))

    def _is_sorted_by_label(self) -> bool:
        first = leaves(self.sample)[-1]
        if first[0].dtype.kind not in "iub" or any(not np.array_equal(label, first[0]) for label in first):
            return False
        return bool(np.mean([np.array_equal(label, first[0]) for label in leaves(self._spread_sample)[-1]]) < 0.75)

    def _examples(self, records: tf.data.Dataset) -> tf.data.Dataset:
        unshaped = tf.autograph.experimental.do_not_convert(lambda i, each: self.example(each, 0, i, is_shaped=False))
        with tf.device(HOST):
            return records.enumerate().map(unshaped)

    def _sample_of(self, records: tf.data.Dataset) -> Any:
        return map_leaves(lambda *tensors: [np.asarray(tensor) for tensor in tensors], *self._examples(records))


def shuffled(records: tf.data.Dataset, buffer: int, seed: tf.Tensor) -> tf.data.Dataset:
    """For a `flat_map` over epochs. The order follows from `seed` alone."""
    tf.compat.v1.get_default_graph().seed = 1  # in the place of the global seed, which may differ between ranks
    return records.shuffle(buffer, seed, reshuffle_each_iteration=False)


def _count(records: tf.data.Dataset) -> int:
    count = int(records.cardinality())
    if count == tf.data.INFINITE_CARDINALITY:
        raise DistampError("distamp needs a pipeline that ends; remove its .repeat()")
    count = count if count >= 0 else int(records.reduce(np.int64(0), lambda seen, _: seen + 1))
    if not count:
        raise DistampError("the pipeline has no examples")
    return count


def _with_tuples(value: Any) -> Any:
    """As tf.data reads what a function returns."""
    return tuple(value) if isinstance(value, list) else value


def _as_tensor(value: Any) -> Any:
    return value if tf.is_tensor(value) else tf.convert_to_tensor(value)


def _dense(value: Any) -> tf.Tensor:
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.to_dense(value)
    return value.to_tensor() if isinstance(value, tf.RaggedTensor) else tf.convert_to_tensor(value)
