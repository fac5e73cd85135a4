"""The three steps that Keras's `fit` and `evaluate` take on all ranks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from distamp.cluster import watchdog
from distamp.cluster.collectives import Cluster
from distamp.cluster.flags import Flags
from distamp.internals import trainer
from distamp.internals.layers import TrainableChanges, set_keras_mask, trainable_flags, unique
from distamp.internals.randomness import global_seed
from distamp.step import means
from distamp.step.forward import Forward, size_of
from distamp.step.optimizer import DistributedOptimizer
from distamp.step.train_step import TrainStep


def loss_and_metrics(model: keras.Model, batch: Any, *, training: bool, is_padded: bool) -> tf.Tensor:
    """What Keras's stock steps compute. With `is_padded`, the weights are `shard`'s, and are 0 for its padding."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    outputs = trainer.outputs_of(model, x, training=training)
    if is_padded and tf.is_tensor(outputs):  # only a mask keeps the padding out of Keras's divisors
        set_keras_mask(outputs, weights != 0)
    loss = trainer.track_loss(model, x, y, outputs, weights, training=training)
    model.compute_metrics(x, y, outputs, sample_weight=weights)
    return means.total(loss) if loss.shape.rank else loss  # Keras's gradient adds up a loss that is not reduced


class StockStep(TrainStep):
    """In the place of Keras's `train_step`."""

    def __init__(self, model: keras.Model, *, is_padded: bool) -> None:
        self._model = model
        loss = functools.partial(loss_and_metrics, model, training=True, is_padded=is_padded)
        super().__init__(model, model.optimizer, loss, name="fit", xla=model.jit_compile, eager=model.run_eagerly)

    def _metrics(self) -> Sequence[keras.Metric]:
        return list(self._model.metrics)

    def _report(self) -> Any:
        return self._model.get_metrics_result()


class SharedLogs:
    """Makes the logs of a model's own step those of all ranks."""

    def __init__(self, model: keras.Model, function: Callable[[Any], Any]) -> None:
        self._model, self._function = model, function
        self._results: dict[str, tuple[keras.Metric, int]] = {}  # the logs that are a metric's result, or part of it

    def __call__(self, batch: Any) -> Any:
        """Runs the step, and notes where its logs come from. Their names need not be those of their metrics."""
        given: list[tuple[Any, keras.Metric, int]] = []

        def result_of(metric: keras.Metric) -> Any:
            result = type(metric).result(metric)
            given.extend((part, metric, index) for index, part in enumerate(tf.nest.flatten(result)))
            return result

        metrics = unique(self._model.metrics)
        for metric in metrics:
            vars(metric)["result"] = functools.partial(result_of, metric)
        try:
            logs = _flat(self._function(batch) or {})
        finally:
            for metric in metrics:
                del vars(metric)["result"]
        self._results = {key: origin[1:] for key, value in logs.items() for origin in given if origin[0] is value}
        return logs

    def merged(self, logs: Any, weight: Any, cluster: Cluster, name: str) -> dict[str, Any]:
        """Once the metrics have been merged: their results, and the mean of any other number."""
        shared = {key: tf.nest.flatten(metric.result())[index] for key, (metric, index) in self._results.items()}
        numbers = {key: tf.cast(value, tf.float32) for key, value in logs.items() if key not in shared}
        numbers = {key: value for key, value in numbers.items() if value.shape.rank == 0}
        if numbers:
            sums = cluster.allreduce(tf.stack([1.0, *numbers.values()]) * weight, f"{name}_logs")
            shared |= {key: sums[index] / sums[0] for index, key in enumerate(numbers, 1)}
        return {**logs, **shared}


def _flat(logs: dict[str, Any]) -> dict[str, Any]:
    """A metric's result may be a dict, whose keys Keras shows in place of the metric's name."""
    parts = [_flat(value) if isinstance(value, dict) else {key: value} for key, value in logs.items()]
    return {key: value for part in parts for key, value in part.items()}


class CustomStep:
    """Runs a model's own `train_step`, whose optimizers exchange their gradients themselves.

    XLA cannot compile it, since those collectives are inside it.
    """

    def __init__(
        self, model: keras.Model, optimizers: Sequence[DistributedOptimizer], cluster: Cluster, flags: Flags
    ) -> None:
        self._model, self._optimizers, self._cluster, self._flags = model, optimizers, cluster, flags
        self.accumulate = max(optimizer.accumulate for optimizer in optimizers)
        self.reported: dict[str, Any] = {}
        self._logs = SharedLogs(model, model.train_step)
        self.updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._waiting: list[Any] = []
        # A variable, since TensorFlow would work out an allreduce of constants ahead of the step.
        self._full_batch = tf.Variable(0.0, trainable=False)
        self._trainable: tuple[int, list[bool]] = (-1, [])

    def __call__(self, batch: Any) -> bool:
        self._waiting.append(batch)
        return len(self._waiting) == self.accumulate and self.flush()

    def flush(self) -> bool:
        batches, self._waiting = self._waiting, []
        if not batches:
            return False
        watchdog.arrive()
        self.trace(batches[0])
        numbered = [(batch, tf.constant(number, tf.int64)) for number, batch in enumerate(batches)]
        self._forward.count(numbered)
        for batch, number in numbered:
            self.reported, flags = self._run(batch, number)
        for optimizer in self._optimizers:
            if optimizer.own_loop:
                optimizer.own_loop.flush()
        self._flags.note(flags.numpy().tolist())
        self.updates.assign_add(1)
        return True

    def trace(self, batch: Any) -> None:
        model = self._model
        if self._trainable[0] < 0:
            self._full_batch.assign(max(self._cluster.gather(int(size_of(batch)))))
        if self._trainable[0] != TrainableChanges.count:
            flags = trainable_flags([model])
            if flags != self._trainable[1]:
                self._forward = Forward(
                    self._cluster,
                    self._logs,
                    [model],
                    metrics=lambda: model.metrics,
                    position=self.updates.read_value,
                    seed=global_seed(),
                    accumulate=self.accumulate,
                    xla=False,
                    eager=model.run_eagerly,
                )
                self._name = f"custom{next(self._cluster.serial_numbers)}"
                self._run = self._forward.compile(self._step, xla=False)
                if not model.run_eagerly:
                    self._run.trace(batch, tf.constant(0, tf.int64))
            self._trainable = TrainableChanges.count, trainable_flags([model])

    def _step(self, batch: Any, number: tf.Tensor) -> tuple[dict[str, Any], tf.Tensor]:
        flags, weight = self._flags.count(), tf.cast(size_of(batch), tf.float32) / self._full_batch
        for optimizer in self._optimizers:
            optimizer.batch_weight = lambda: weight
        try:
            logs, state, _ = self._forward(batch, number, merges_each=True)
        finally:
            for optimizer in self._optimizers:
                optimizer.batch_weight = None
        finite = state.merge(f"{self._name}_state")
        for optimizer in self._optimizers:
            optimizer.statistics.update(optimizer.inner_optimizer, finite)
        return self._logs.merged(logs, weight, self._cluster, self._name), flags


class TestStep:
    """Evaluates one batch on each rank, and merges the metrics at the end."""

    def __init__(self, model: keras.Model, cluster: Cluster, *, is_padded: bool, is_even: bool) -> None:
        """Only if the ranks are known to have `is_even` numbers of batches can they share a batch's divisor."""
        self._model, self._cluster = model, cluster

        def stock(batch: Any) -> dict[str, Any]:
            loss_and_metrics(model, batch, training=False, is_padded=is_padded)
            return dict(model.get_metrics_result())

        self._logs = SharedLogs(model, stock if type(model).test_step is keras.Model.test_step else model.test_step)
        how = {"xla": model.jit_compile, "eager": model.run_eagerly, "shares_divisors": is_even}
        self._forward = Forward(cluster, self._logs, [model], metrics=lambda: model.metrics, **how)
        self._run = self._forward.compile(self._step, xla=self._forward.xla)
        self._batches = 0

    def __call__(self, batch: Any) -> Any:
        watchdog.arrive()
        number = tf.constant(self._batches, tf.int64)
        if not self._forward.eager:
            self._run.trace(batch, number)
        self._forward.count([(batch, number)])
        self._batches += 1
        self._size = size_of(batch)
        return self._run(batch, number)

    def end(self, logs: Any) -> dict[str, Any]:
        self._batches = 0
        self._state.merge("test_state")
        return self._logs.merged(logs, self._size, self._cluster, "test")

    def _step(self, batch: Any, number: tf.Tensor) -> Any:
        logs, self._state, _ = self._forward(batch, number)
        return logs
