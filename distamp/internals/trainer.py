"""The places at which distamp joins Keras's own `fit` and `evaluate`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing, data_adapter_utils

train_validation_split = array_slicing.train_validation_split
class_weight_to_sample_weights = data_adapter_utils.class_weight_to_sample_weights
are_arrays = array_data_adapter.can_convert_arrays

# Each stock method, and the name of the one that stands in for it.
_METHODS = {
    **{name: name for name in ("fit", "evaluate", "load_weights", "make_train_function", "make_test_function")},
    "_get_metrics_result_or_logs": "end_pass",
}


def delegate(find: Callable[[keras.Model], object | None]) -> None:
    """From here on, a model for which `find` has an object calls that one's methods, with the stock method first."""

    def delegated(stock: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(model: keras.Model, *arguments: Any, **options: Any) -> Any:
            bound = stock.__get__(model)
            other = find(model)
            return getattr(other, name)(bound, *arguments, **options) if other else bound(*arguments, **options)

        return method

    for stock_name, name in _METHODS.items():
        setattr(keras.Model, stock_name, delegated(getattr(keras.Model, stock_name), name))


def compilation_of(model: keras.Model) -> object:
    """An object that each `compile` makes anew."""
    return model._loss_tracker


def is_validation(options: dict[str, Any]) -> bool:
    """Whether `fit` has called `evaluate` with these options."""
    return bool(options.get("_use_cached_eval_dataset"))


def build_for_batch(model: keras.Model, batch: Any) -> None:
    """Makes the variables of the model and of its metrics. An optimizer gets its own when it is first used."""
    optimizer = vars(model).pop("optimizer")
    vars(model)["optimizer"] = None
    try:
        model._symbolic_build(data_batch=batch)
    finally:
        vars(model)["optimizer"] = optimizer


def outputs_of(model: keras.Model, x: Any, *, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def track_loss(model: keras.Model, x: Any, y: Any, outputs: Any, weights: Any, *, training: bool) -> tf.Tensor:
    """The compiled loss, which it also adds to the model's logs."""
    loss = model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=weights, training=training)
    examples = tf.shape(next(part for part in tf.nest.flatten(x) if part is not None))[0]
    model._loss_tracker.update_state(loss, sample_weight=examples)
    return loss


def initial_epoch(model: keras.Model) -> int | None:
    """What a callback has set in `on_train_begin`, as BackupAndRestore does."""
    return model._initial_epoch


def set_initial_epoch(model: keras.Model, epoch: int | None) -> None:
    model._initial_epoch = epoch


def after_ema_swaps(swap: Callable[[keras.Model], None]) -> None:
    """From here on `swap` runs whenever Keras's SwapEMAWeights has swapped a model's trained weights."""
    stock = keras.callbacks.SwapEMAWeights._swap_variables

    def swap_all(callback: keras.callbacks.SwapEMAWeights) -> None:
        stock(callback)
        swap(callback.model)

    keras.callbacks.SwapEMAWeights._swap_variables = swap_all
