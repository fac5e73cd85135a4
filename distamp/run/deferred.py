"""Arrays that are read one at a time, so that a save or a load needs memory for only the largest."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distamp.data.source import Array


class Deferred:
    """`np.asarray` reads it, and does so anew each time."""

    def __init__(self, shape: tuple[int, ...], read: Callable[[], Any]) -> None:
        self.shape, self._read = tuple(shape), read

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._read(), dtype, copy=copy)


type Stored = Array | Deferred
