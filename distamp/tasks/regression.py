"""Numbers for each example, pixel or token."""

import tensorflow as tf

from distamp.errors import DistampError


class Regression:
    takes_one_head = True

    def __init__(self, loss: str = "squared") -> None:
        self._loss = loss

    def loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        error = tf.abs(_error(outputs, targets))
        if self._loss == "huber":
            return tf.where(error < 1, error**2 / 2, error - 0.5)
        return error if self._loss == "absolute" else tf.square(error)

    def metrics(self, outputs: tf.Tensor, targets: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"absolute_error": tf.abs(_error(outputs, targets))}

    def for_metric(self, metric: object, outputs: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if outputs.shape.rank == 1:
            outputs = outputs[:, None]
        return outputs, tf.reshape(tf.cast(targets, tf.float32), tf.shape(outputs))


def _error(outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    if outputs.shape.rank == targets.shape.rank + 1 and outputs.shape[-1] == 1:
        outputs = outputs[..., 0]
    elif targets.shape.rank == outputs.shape.rank + 1 and targets.shape[-1] == 1:
        targets = targets[..., 0]
    if not outputs.shape.is_compatible_with(targets.shape):
        raise DistampError(f"task: the outputs have shape {outputs.shape}, but the targets {targets.shape}")
    return outputs - tf.cast(targets, tf.float32)
