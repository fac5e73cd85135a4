"""What a data set is to distamp: a length, and a way to read any examples."""

import abc
import functools
import sys
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from distamp.errors import DistampError
from distamp.structure import leaves, map_leaves

Array = npt.NDArray[Any]
SAMPLE_SIZE = 64
_data_sets: weakref.WeakValueDictionary[int, DataSet] = weakref.WeakValueDictionary()


def as_batch(values: npt.ArrayLike) -> Array:
    """NumPy's arithmetic gives float64, which Keras and the loss do not take."""
    array = np.asarray(values)
    if array.dtype.kind in "US":
        return (np.char.encode(array) if array.dtype.kind == "U" else array).astype(object)
    return array.astype(np.float32) if array.dtype == np.float64 else array


class Source(Protocol):
    def __len__(self) -> int: ...

    def read(self, indices: Array) -> tuple[Any, ...]:
        """The inputs, the targets and perhaps the weights of these examples: arrays, or dicts or tuples of them.

        Each array has a row for each example. Examples of different lengths come as a list of arrays instead.
        If it also has a parameter `seeds`, training passes one for each example's random changes.
        """


@dataclass(frozen=True)
class Spec:
    """Of one example's array. An axis whose length varies is None."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, *arrays: Array) -> Spec:
        if len({array.ndim for array in arrays}) > 1:
            raise DistampError(f"data.name: one array has the shapes {sorted({array.shape for array in arrays})[:4]}")
        axes = zip(*(array.shape for array in arrays), strict=True)
        dtype = np.result_type(*{array.dtype for array in arrays if array.size} or {arrays[0].dtype})
        return cls(tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes), dtype)


@dataclass(frozen=True)
class ArraySource:
    inputs: Any
    targets: Any
    weights: Any = None

    def __post_init__(self) -> None:
        if len(lengths := {len(leaf) for leaf in leaves(self.arrays)}) > 1:
            raise DistampError(
                f"an ArraySource needs arrays of one length, not of {sorted(lengths)}; "
                "give several inputs as a dict or a tuple"
            )

    @property
    def arrays(self) -> tuple[Any, ...]:
        return (self.inputs, self.targets) if self.weights is None else (self.inputs, self.targets, self.weights)

    def __len__(self) -> int:
        return len(leaves(self.inputs)[0])

    def read(self, indices: Array) -> tuple[Any, ...]:
        def rows(array: Any) -> Any:
            # A pandas column would be indexed by its labels.
            return [array[i] for i in indices] if isinstance(array, list) else np.asarray(array)[indices]

        return tuple(map_leaves(rows, self.arrays))


class EncodedImages(abc.ABC):
    """A source of image files' bytes, which the pipeline decodes to RGB squares of `size` pixels a side."""

    size: int

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def example(self, index: int) -> tuple[bytes, int]:
        """The file's content and its label. Several threads call it at once."""

    def name_of(self, index: int) -> str:
        return f"example {index}"

    def read(self, indices: Array) -> tuple[Array, Array]:
        contents, labels = zip(*map(self.example, indices.tolist()), strict=True)
        return np.array(contents, object), np.array(labels, np.int64)


def read_checked(source: Source, indices: Array, **seeds: Array) -> tuple[Any, ...]:
    """Each leaf is an array, or a list of arrays whose shapes differ."""
    parts = source.read(indices, **seeds)
    if not (isinstance(parts, tuple | list) and len(parts) in (2, 3)):
        raise DistampError(
            f"data.name: read should give (inputs, targets) or (inputs, targets, weights), not {parts!r:.80}"
        )

    def checked(leaf: Any) -> Any:
        if len(leaf) != len(indices):
            raise DistampError(
                f"data.name: read gave {len(leaf)} rows for {len(indices)} examples; "
                "give several inputs or targets as a dict or a tuple"
            )
        is_listed = isinstance(leaf, list) or (getattr(leaf, "dtype", None) == np.dtype(object) and np.ndim(leaf[0]))
        if is_listed and len({np.shape(row) for row in leaf}) > 1:
            return [as_batch(row) for row in leaf]
        return as_batch(list(leaf) if is_listed else leaf)

    return tuple(map_leaves(checked, tuple(parts)))


def _spread(source: Source) -> Array:
    return np.linspace(0, len(source) - 1, SAMPLE_SIZE).astype(np.int64)


def specs_of(source: Any) -> tuple[Any, ...]:
    """Of its inputs, its targets and any weights, judged by a sample."""
    if hasattr(source, "specs"):
        return tuple(source.specs)
    if isinstance(source, EncodedImages):
        return Spec((source.size, source.size, 3), np.dtype(np.uint8)), Spec((), np.dtype(np.int64))
    # Also one by one, since a source may pad what it reads to the longest example in it.
    reads = [read_checked(source, indices) for indices in (_spread(source), *_spread(source)[::21, np.newaxis])]
    if isinstance(source, ArraySource) and any(isinstance(leaf, list) for leaf in leaves(source.arrays)):
        reads.append(read_checked(source, np.arange(len(source))))
    return tuple(map_leaves(lambda *each: Spec.of(*(np.asarray(row) for leaf in each for row in leaf)), *reads))


@dataclass(frozen=True, eq=False)
class DataSet:
    """`train` and `test` are sources, or tf.data pipelines of single examples."""

    train: Any
    test: Any
    num_outputs: Any  # a number, or for several heads a dict or tuple of them
    class_names: Sequence[str] = ()
    readers: int = 1  # threads that may call a source's `read` at once
    shuffle_block: int = 1  # neighbours that stay together when the training set is shuffled
    test_origin: str = ""  # where the test set came from, which each run prints
    lengths: Sequence[int] = ()  # that sequences are padded to, in place of the usual ones

    def __post_init__(self) -> None:
        for split in ("train", "test"):
            object.__setattr__(self, split, as_source(getattr(self, split), split))
        if hasattr(self.train, "require_apart_from"):
            self.train.require_apart_from(self.test)
        _data_sets[id(self.train)] = _data_sets[id(self.test)] = self

    @classmethod
    def around(cls, source: Any) -> DataSet:
        """The data set that this source is a split of, or else one of that source alone."""
        return _data_sets.get(id(source)) or cls(source, source, 0)

    @staticmethod
    def all_in_use() -> list[DataSet]:
        return list({id(data): data for data in _data_sets.values()}.values())

    @functools.cached_property
    def specs(self) -> tuple[Any, ...]:
        """Those that fit both splits."""
        train, test = specs_of(self.train), specs_of(self.test)

        def merged(one: Spec, other: Spec) -> Spec:
            shapes = zip(one.shape, other.shape, strict=False)
            is_sequence = None in one.shape or None in other.shape
            return Spec(tuple(a if a == b or not is_sequence else None for a, b in shapes), one.dtype)

        try:
            return (*map_leaves(merged, train[:2], test[:2]), *train[2:])
        except KeyError, ValueError, TypeError, AttributeError:
            raise DistampError(f"data.name: the training set has {train[:2]}, but the test set {test[:2]}") from None

    @property
    def input_specs(self) -> Any:
        return self.specs[0]

    @property
    def input_shape(self) -> Any:
        return map_leaves(lambda spec: spec.shape, self.input_specs)

    def describe(self) -> dict[str, Any]:
        """What it takes to build the model again, and to read its outputs."""
        return {
            "input_shape": self.input_shape,
            "input_dtype": map_leaves(lambda spec: spec.dtype.name, self.input_specs),
            "num_outputs": map_leaves(int, self.num_outputs),
            "class_names": list(map(str, self.class_names)),
        }

    def fingerprint(self) -> str:
        """Tells data sets apart by their content: all of it for arrays, and otherwise 64 examples a split.

        What follows a semicolon is absent from the fingerprints of older runs.
        """
        checksum = 0
        for source in (self.train, self.test):
            if isinstance(source, ArraySource):
                sample = source.arrays
            else:
                sample = source.sample if hasattr(source, "specs") else tuple(source.read(_spread(source)))
            for leaf in leaves(sample):
                checksum = _checksum(leaf, checksum)
        text = f"{len(self.train)} + {len(self.test)} examples of shape {self.input_shape}, checksum {checksum:08x}"
        labels = [f"{s.labels_checksum:08x}" for s in (self.train, self.test) if hasattr(s, "labels_checksum")]
        return f"{text}; labels {' '.join(labels)}" if labels else text


def as_source(thing: Any, split: str = "the data") -> Any:
    tf = sys.modules.get("tensorflow")  # only somebody who has loaded it can have made a pipeline
    if tf and isinstance(thing, tf.data.Dataset):
        from distamp.data.user_pipeline import UserPipeline

        return UserPipeline.of_examples(thing)
    if not (hasattr(thing, "__len__") and (hasattr(thing, "read") or hasattr(thing, "specs")) and len(thing)):
        raise DistampError(
            f"data.name: {split} should be a tf.data.Dataset, or have read(indices) and a length above 0"
        )
    return thing


def _checksum(values: Any, checksum: int) -> int:
    if isinstance(values, bytes | str):
        return zlib.crc32(values.encode() if isinstance(values, str) else values, checksum)
    if isinstance(values, list) or np.asarray(values).dtype == object:
        return functools.reduce(lambda checksum, row: _checksum(row, checksum), values, checksum)
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data, checksum)
