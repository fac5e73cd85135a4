"""What a forward pass changes, such as batch norm's statistics: merged over ranks, or undone on a skip."""

import math
from collections.abc import Sequence

import keras
import tensorflow as tf

from distamp.optim.buckets import Buckets


class ForwardState:
    """Ranks exchange how far each variable has moved, so one that has not moved keeps its exact bits."""

    def __init__(self, averaged: Sequence[keras.Variable], summed: Sequence[keras.Variable], ranks: int) -> None:
        self._groups = (_Group(averaged, share=1 / ranks), _Group(summed, share=1.0))

    def remember(self) -> None:
        """Takes the present values as those that the next update starts from."""
        for group in self._groups:
            group.kept.assign(group.read())

    def undo(self) -> None:
        for group in self._groups:
            group.write(group.kept.read_value())

    def changes(self) -> tf.Tensor:
        return tf.concat([group.change() for group in self._groups], axis=0)

    def is_finite(self, changes: tf.Tensor) -> tf.Tensor:
        # The summed ones are metrics, which may be NaN without harm to the model.
        return tf.reduce_all(tf.math.is_finite(changes[: self._groups[0].size]))

    def settle(self, changes: tf.Tensor, accept: tf.Tensor) -> None:
        parts = tf.split(changes, [group.size for group in self._groups])
        for group, change in zip(self._groups, parts, strict=True):
            group.write(tf.where(accept, group.kept + change, group.kept))


class _Group:
    def __init__(self, variables: Sequence[keras.Variable], share: float) -> None:
        self._variables = list(variables)
        self._share = share
        self._buckets = Buckets([variable.shape for variable in variables], capacity=math.inf)
        self.kept = tf.Variable(self.read(), trainable=False)
        self.size = self.kept.shape[0]

    def read(self) -> tf.Tensor:
        return self._buckets.pack([v.value for v in self._variables])[0] if self._variables else tf.zeros([0])

    def change(self) -> tf.Tensor:
        now = self.read()
        return tf.where(now == self.kept, 0.0, now - self.kept) * self._share  # a constant may hold inf

    def write(self, flat: tf.Tensor) -> None:
        if self._variables:
            self.kept.assign(flat)
            for variable, value in zip(self._variables, self._buckets.unpack([flat]), strict=True):
                variable.value.assign(tf.cast(value, variable.dtype), read_value=False)
