"""One class for each example, pixel or token. A single output is the logit of class 1."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from distamp.errors import DistampError
from distamp.internals import graphs
from distamp.internals.layers import metric_options
from distamp.step.traps import require_logits


class Classification:
    takes_one_head = True

    def __init__(
        self,
        label_smoothing: float = 0.0,
        ignore_label: int | None = None,
        class_weights: Sequence[float] | None = None,
    ) -> None:
        self._smoothing, self._ignored, self._class_weights = label_smoothing, ignore_label, class_weights

    def loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        require_logits(outputs)
        return _cross_entropy(*self._paired(outputs, targets), self._smoothing)

    def metrics(self, outputs: tf.Tensor, targets: tf.Tensor) -> dict[str, tf.Tensor]:
        logits, labels = self._paired(outputs, targets)
        # Unsmoothed, so that runs with different smoothing compare.
        return {"loss": _cross_entropy(logits, labels, 0.0), "accuracy": tf.argmax(logits, axis=-1) == labels}

    def weights(self, targets: tf.Tensor) -> tf.Tensor | None:
        return None if self._ignored is None else tf.cast(targets, tf.int64) != self._ignored

    def loss_weights(self, targets: tf.Tensor) -> tf.Tensor | None:
        return (
            tf.gather(tf.constant(self._class_weights, tf.float32), self._labels(targets))
            if self._class_weights
            else None
        )

    def for_metric(self, metric: keras.Metric, outputs: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Keras's metrics each want their own form of outputs and labels, and most take a wrong one without a word."""
        if not type(metric).update_state.__module__.startswith("keras."):
            return outputs, targets
        logits, labels = self._paired(outputs, targets)
        classes, kind = logits.shape[-1], type(metric).__name__
        options = metric_options(metric)
        scores = logits if options.get("from_logits") else tf.nn.softmax(logits)
        if kind.startswith("Sparse"):
            return scores, labels
        if kind in ("Accuracy", "IoU", "MeanIoU") and options.get("sparse_y_true", True):
            return tf.argmax(logits, axis=-1) if options.get("sparse_y_pred", True) else scores, labels
        is_by_class = options.get("class_id") is not None or options.get("multi_label") or options.get("top_k")
        if classes == 2 and (kind.startswith("Binary") or hasattr(metric, "thresholds")) and not is_by_class:
            odds = logits[..., 1:] - logits[..., :1]
            return odds if options.get("from_logits") else tf.sigmoid(odds), tf.cast(labels[..., None], tf.float32)
        if kind == "AUC" and options.get("from_logits"):  # it takes a sigmoid of each, as of one class against the rest
            scores = tf.nn.log_softmax(logits) - tf.math.log1p(-tf.minimum(tf.nn.softmax(logits), 1 - 1e-7))
        return scores, tf.one_hot(labels, classes)

    def _labels(self, targets: tf.Tensor) -> tf.Tensor:
        labels = tf.cast(targets, tf.int64)
        return labels if self._ignored is None else tf.where(labels == self._ignored, tf.zeros_like(labels), labels)

    def _paired(self, outputs: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if targets.shape.rank == outputs.shape.rank and targets.shape[-1] == 1:
            targets = targets[..., 0]
        if not outputs.shape[:-1].is_compatible_with(targets.shape):
            raise DistampError(
                f"task: outputs of shape {outputs.shape} need one whole number for each row of logits, "
                f"but the targets have shape {targets.shape}"
            )
        logits = tf.concat([tf.zeros_like(outputs), outputs], axis=-1) if outputs.shape[-1] == 1 else outputs
        if self._class_weights and len(self._class_weights) != logits.shape[-1]:
            raise DistampError(
                f"task.class_weights has {len(self._class_weights)} values, for {logits.shape[-1]} classes"
            )
        return logits, self._labels(targets)


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor, smoothing: float) -> tf.Tensor:
    if graphs.is_under_xla():
        return _fusable_cross_entropy(logits, labels, smoothing)
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    if not smoothing:
        return loss
    return (1 - smoothing) * loss - smoothing * tf.reduce_mean(tf.nn.log_softmax(logits), axis=-1)


def _fusable_cross_entropy(logits: tf.Tensor, labels: tf.Tensor, smoothing: float) -> tf.Tensor:
    """XLA computes this and its gradient straight from the half-precision logits, and stores none in fp32."""
    classes = tf.shape(logits, tf.int64)[-1]
    is_label = tf.range(classes) == labels[..., None]
    shifted = logits - tf.stop_gradient(tf.reduce_max(logits, axis=-1, keepdims=True))
    target = tf.reduce_sum(tf.where(is_label, shifted, 0.0), axis=-1)
    if smoothing:
        target = (1 - smoothing) * target + smoothing * tf.reduce_mean(shifted, axis=-1)
    loss = tf.math.log(tf.reduce_sum(tf.exp(shifted), axis=-1)) - target
    return tf.where((labels >= 0) & (labels < classes), loss, float("nan"))  # as TensorFlow's own kernel on a GPU
