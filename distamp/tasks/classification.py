"""One class for each example."""

import tensorflow as tf


class Classification:
    def __init__(self, label_smoothing: float = 0.0) -> None:
        self._smoothing = label_smoothing

    def loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return _cross_entropy(outputs, targets, self._smoothing)

    def metrics(self, outputs: tf.Tensor, targets: tf.Tensor) -> dict[str, tf.Tensor]:
        # Unsmoothed, so that runs with different smoothing compare.
        correct = tf.argmax(outputs, axis=-1) == tf.cast(targets, tf.int64)
        return {"loss": _cross_entropy(outputs, targets, 0.0), "accuracy": correct}


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor, smoothing: float) -> tf.Tensor:
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(labels, tf.int64), logits)
    if not smoothing:
        return loss
    return (1 - smoothing) * loss - smoothing * tf.reduce_mean(tf.nn.log_softmax(logits), axis=-1)
