"""The moving average of batch norm's statistics. Averaged weights that met the live statistics would score badly."""

from collections.abc import Iterable

import keras
import tensorflow as tf

from distamp.internals.layers import state_of


class AveragedStatistics:
    def __init__(self) -> None:
        self.pairs: list[tuple[keras.Variable, keras.Variable]] = []  # each variable with its average

    def add(self, layers: Iterable[keras.Layer]) -> None:
        known = {id(variable) for variable, _ in self.pairs}
        for variable in (variable for layer in layers for variable in state_of(layer)):
            if id(variable) not in known and (variable.name.startswith("moving_") or variable.aggregation == "mean"):
                self.pairs.append((variable, keras.Variable(variable.numpy(), trainable=False, name="average")))

    def update(self, optimizer: keras.Optimizer, accept: tf.Tensor) -> None:
        """Call it after the optimizer's update. Like Keras's average, it starts at the first update's values."""
        if self.pairs:
            pace = tf.where(optimizer.iterations.value > 1, 1 - optimizer.ema_momentum, 1.0) * tf.cast(
                accept, tf.float32
            )
            for variable, average in self.pairs:
                average.value.assign_add(pace * (variable.value - average.value), read_value=False)
