"""Hands on each Keras loss's divisor, which Keras takes from one rank's micro-batch alone."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses import loss as stock


def adjust_reductions(adjust: Callable[[tf.Tensor, tf.Tensor | None], tf.Tensor]) -> None:
    """From here on `adjust(loss, divisor)` replaces each sum, with None, and each mean by a mask or by weights."""
    reduce = stock.reduce_weighted_values

    def adjusted(
        values: Any, sample_weight: Any = None, mask: Any = None, reduction: str | None = "mean", dtype: Any = None
    ) -> tf.Tensor:
        loss = reduce(values, sample_weight, mask, reduction, dtype)
        if reduction in (None, "none") or not tf.convert_to_tensor(values).shape.rank:
            return loss
        if reduction == "sum":
            return adjust(loss, None)
        if reduction == "mean_with_sample_weight" and sample_weight is not None:
            weights = stock.apply_mask(tf.cast(sample_weight, tf.float32), mask, "float32", reduction)
            return adjust(loss, tf.reduce_sum(weights))
        return loss if mask is None else adjust(loss, tf.reduce_sum(tf.cast(mask, tf.float32)))

    stock.reduce_weighted_values = adjusted


def watch_logits(watch: Callable[[tf.Tensor], None]) -> None:
    """From here on `watch` sees what each loss with `from_logits=True` gets, unless Keras has the real logits."""
    call = keras.Loss.__call__

    def watched(loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        if getattr(loss, "_fn_kwargs", {}).get("from_logits") and isinstance(y_pred, tf.Tensor):
            is_symbolic_softmax = not tf.executing_eagerly() and y_pred.op.type == "Softmax"
            if not (hasattr(y_pred, "_keras_logits") or is_symbolic_softmax):
                watch(y_pred)
        return call(loss, y_true, y_pred, sample_weight)

    keras.Loss.__call__ = watched
