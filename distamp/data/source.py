"""What a data set is to distamp: a length, and a way to read any examples."""

import abc
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


def as_batch(values: npt.ArrayLike) -> Array:
    """NumPy's arithmetic gives float64, which Keras and the loss do not take."""
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype == np.float64 else array


class Source(Protocol):
    def __len__(self) -> int: ...

    def read(self, indices: Array) -> tuple[Array, Array]:
        """The inputs and the targets of these examples, each stacked along a first axis.

        If it also has a parameter `seeds`, training passes one for each example's random changes.
        """


@dataclass(frozen=True)
class ArraySource:
    inputs: Array
    targets: Array

    def __len__(self) -> int:
        return len(self.inputs)

    def read(self, indices: Array) -> tuple[Array, Array]:
        return self.inputs[indices], self.targets[indices]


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


@dataclass(frozen=True)
class DataSet:
    train: Source
    test: Source
    num_outputs: int
    class_names: Sequence[str] = ()
    readers: int = 1  # threads that may call a source's `read` at once
    shuffle_block: int = 1  # neighbours that stay together when the training set is shuffled
    test_origin: str = ""  # where the test set came from, which each run prints

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.specimen().shape[1:]

    def specimen(self) -> Array:
        """A batch of one input, with the shape and type that a step gets."""
        if isinstance(self.train, EncodedImages):
            return np.zeros((1, self.train.size, self.train.size, 3), np.uint8)
        return as_batch(self.train.read(np.array([0]))[0])

    def describe(self) -> dict[str, Any]:
        """What it takes to build the model again, and to read its outputs."""
        return {
            "input_shape": self.input_shape,
            "input_dtype": self.specimen().dtype.name,
            "num_outputs": int(self.num_outputs),
            "class_names": list(map(str, self.class_names)),
        }

    def fingerprint(self) -> str:
        """Tells data sets apart by their content: all of it for arrays, and otherwise 64 examples a split."""
        checksum = 0
        for source in (self.train, self.test):
            spread = np.linspace(0, len(source) - 1, 64).astype(np.int64)
            for array in (source.inputs, source.targets) if isinstance(source, ArraySource) else source.read(spread):
                content = b"".join(array) if array.dtype == object else np.ascontiguousarray(array).data
                checksum = zlib.crc32(content, checksum)
        return f"{len(self.train)} + {len(self.test)} examples of shape {self.input_shape}, checksum {checksum:08x}"
