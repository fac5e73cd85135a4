"""Packs many tensors into a few flat ones, in an order that depends on their shapes alone."""

import itertools
import math
from collections.abc import Sequence

import tensorflow as tf

BUCKET_ELEMENTS = 2**23  # 16 MiB in fp16: large enough to fill a link, small enough to overlap
_ALIGNMENT = 16  # elements; TensorFlow slices at such bounds without a copy


class Buckets:
    def __init__(
        self, shapes: Sequence[Sequence[int]], capacity: float = BUCKET_ELEMENTS, *, dtype: tf.DType = tf.float32
    ) -> None:
        self._dtype = dtype
        self._shapes = [tuple(shape) for shape in shapes]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._members: list[list[int]] = []
        filled = 0
        # Last layer first, as the backward pass finishes them, so that a bucket can leave before its end.
        for index, size in reversed(list(enumerate(self._sizes))):
            if not self._members or filled + size > capacity:
                self._members.append([])
                filled = 0
            self._members[-1].append(index)
            filled += size
        for members in self._members:
            members.sort(key=self._is_odd)

    def pack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        flat = [
            _reshaped(tf.cast(tensor, self._dtype), [size]) for tensor, size in zip(tensors, self._sizes, strict=True)
        ]
        return [tf.concat([flat[index] for index in members], axis=0) for members in self._members]

    def unpack(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        tensors: dict[int, tf.Tensor] = {}
        for bucket, members in zip(buckets, self._members, strict=True):
            start = 0
            for _, group in itertools.groupby(members, self._is_odd):  # one odd size would have all of them copied
                sizes = {index: self._sizes[index] for index in group}
                part = tf.slice(bucket, [start], [sum(sizes.values())])
                tensors.update(zip(sizes, tf.split(part, list(sizes.values())), strict=True))
                start += sum(sizes.values())
        return [_reshaped(tensors[index], shape) for index, shape in enumerate(self._shapes)]

    def _is_odd(self, index: int) -> bool:
        return self._sizes[index] % _ALIGNMENT != 0


def _reshaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Most of a model's variables are flat already, and each op saved shortens the start."""
    return tensor if tensor.shape == shape else tf.reshape(tensor, shape)
