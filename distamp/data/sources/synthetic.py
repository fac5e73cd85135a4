"""Made-up images that a model can learn, for benchmarks and for trying a cluster without any files."""

from dataclasses import dataclass

import numpy as np

from distamp.data.source import Array, ArraySource, DataSet

DISTINCT_IMAGES = 256  # then they repeat, so that any length costs the same memory


@dataclass(frozen=True)
class _Repeating:
    pool: ArraySource
    length: int

    def __len__(self) -> int:
        return self.length

    def read(self, indices: Array) -> tuple[Array, Array]:
        return self.pool.read(indices % len(self.pool))


def make_synthetic(examples: int, test_examples: int, size: int, channels: int, classes: int) -> DataSet:
    """Each image is half its class's pattern and half noise."""
    random = np.random.RandomState(0)
    used_classes = min(classes, DISTINCT_IMAGES)
    patterns = random.randint(128, size=(used_classes, size, size, channels), dtype=np.uint8)

    def split(length: int) -> _Repeating:
        labels = np.arange(min(length, DISTINCT_IMAGES)) % used_classes
        noise = random.randint(128, size=(len(labels), size, size, channels), dtype=np.uint8)
        return _Repeating(ArraySource(patterns[labels] + noise, labels), length)

    return DataSet(split(examples), split(test_examples), classes, test_origin="made up, like the training set")
