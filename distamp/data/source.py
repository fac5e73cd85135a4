"""What a data set is to distamp: a length, and a way to read any examples."""

import zlib
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


class Source(Protocol):
    def __len__(self) -> int: ...

    def read(self, indices: Array) -> tuple[Array, Array]:
        """The inputs and the targets of these examples, each stacked along a first axis."""


@dataclass(frozen=True)
class ArraySource:
    inputs: Array
    targets: Array

    def __len__(self) -> int:
        return len(self.inputs)

    def read(self, indices: Array) -> tuple[Array, Array]:
        return self.inputs[indices], self.targets[indices]


@dataclass(frozen=True)
class DataSet:
    train: Source
    test: Source
    num_outputs: int

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.read(np.array([0]))[0].shape[1:]

    def fingerprint(self) -> str:
        """Tells data sets apart by their content: all of it for arrays, and otherwise 64 examples a split."""
        checksum = 0
        for source in (self.train, self.test):
            spread = np.linspace(0, len(source) - 1, 64).astype(np.int64)
            for array in (source.inputs, source.targets) if isinstance(source, ArraySource) else source.read(spread):
                checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return f"{len(self.train)} + {len(self.test)} examples of shape {self.input_shape}, checksum {checksum:08x}"
