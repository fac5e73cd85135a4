"""Packs many tensors into a few flat ones, in an order that depends on their shapes alone."""

import math
from collections.abc import Sequence

import tensorflow as tf

BUCKET_ELEMENTS = 2**23  # 16 MiB in fp16: large enough to fill a link, small enough to overlap
_ALIGNMENT = 16  # elements; TensorFlow slices at such bounds without a copy


class Buckets:
    def __init__(self, shapes: Sequence[Sequence[int]], capacity: float = BUCKET_ELEMENTS) -> None:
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
            members.sort(key=lambda index: self._sizes[index] % _ALIGNMENT != 0)

    def pack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [
            tf.concat([tf.reshape(tf.cast(tensors[index], tf.float32), [-1]) for index in members], axis=0)
            for members in self._members
        ]

    def unpack(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        tensors = {}
        for bucket, members in zip(buckets, self._members, strict=True):
            start = 0
            for index in members:
                size = self._sizes[index]
                tensors[index] = tf.reshape(tf.slice(bucket, [start], [size]), self._shapes[index])
                start += size
        return [tensors[index] for index in range(len(tensors))]
