"""The training step of train.py, of `model.fit` and of a user's own loop."""

import functools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from distamp.batch import Batch
from distamp.cluster import failure, watchdog
from distamp.cluster.devices import HOST
from distamp.cluster.launch import init
from distamp.errors import DistampError
from distamp.internals import graphs
from distamp.internals.layers import (
    PenaltyReads,
    TrainableChanges,
    all_layers,
    tf_variable,
    trainable_flags,
    unique,
    variables_of,
)
from distamp.internals.randomness import global_seed
from distamp.internals.recompute import recompute
from distamp.internals.stages import in_stages
from distamp.step import context, means
from distamp.step.forward import Forward, size_of
from distamp.step.forward_state import ForwardState
from distamp.step.logs import HOLDS_NAN, Layout, Logs, first_bad_example, tallies_of
from distamp.step.optimizer import DistributedOptimizer
from distamp.step.update import Gradients

_MOST_UNREAD = 256  # updates whose logs stay on the device


class _Sent(NamedTuple):
    """What the trace of a backward pass tells the trace that receives its gradients."""

    layout: Layout
    state: ForwardState
    missing: frozenset[int]


class TrainStep:
    """Call it on every rank with a batch. It updates the model, and returns the `Logs` of that update.

    In a run, it splits the batch into the plan's micro-batches. Elsewhere each batch is a micro-batch, and
    every `optimizer.accumulate`-th call makes the update.

    Args:
        model: what it trains: a model, a variable, or a list of those.
        loss_function: maps a micro-batch to its mean loss, or to a loss for each example. It may also return a dict
            of numbers to log. In a run, the model's regularizers are added, unless the function reads `losses`.
        name: tells its logs from another step's. By default it is the function's.
        xla: compile the work before and after the exchange. None: on a GPU, if all layers allow it.
        eager: compile nothing, for debugging.
    """

    # `_prepare` sets these, and again when a layer has been frozen or unfrozen.
    xla: bool
    eager: bool
    fuses: bool
    _forward: Forward
    _update_from_batch: Any
    _add_batch: Any
    _update_from_sums: Callable[[_Sent], Any]
    _sent: _Sent
    _trainable: list[bool]
    _trainable_changes: int
    _is_new: bool

    def __init__(
        self,
        model: Any,
        optimizer: DistributedOptimizer,
        loss_function: Callable[[Any], Any],
        *,
        name: str | None = None,
        xla: bool | None = None,
        eager: bool | None = None,
    ) -> None:
        if not isinstance(optimizer, DistributedOptimizer):
            raise DistampError("a step needs an optimizer for all ranks; wrap it in distamp.DistributedOptimizer(...)")
        self.models = list(model) if isinstance(model, list | tuple) else [model]
        self.optimizer = optimizer
        self.name = name or getattr(loss_function, "__name__", "step").strip("<>")
        self.exchange_seconds = 0.0  # that the last update waited for the sums, once this rank had its gradients
        self.calls = self._updates = 0
        self.last_logs = Logs(self)
        self.reported = self._report()
        self.graph: tf.Graph | None = None  # of a forward and backward pass, once that is traced
        self._cluster, self._context = init(), context.active
        self._loss_function = graphs.with_autograph(loss_function)
        self._flags = self._context.flags
        config = self._context.config
        if config and not self._context.plan:
            raise DistampError("a step follows the run's plan; call run.plan(examples=...) before you make one")
        self._splits = config is not None
        self._recomputes = bool(config and config.train.recompute)
        self.accumulate = self._context.plan.accumulate if config and self._context.plan else optimizer.accumulate
        self._how: dict[str, Any] = {
            "xla": config.train.xla if config and xla is None else xla,
            "eager": config.train.eager if config and eager is None else bool(eager),
            "seed": (config.seed, len(self._context.steps)) if config else (global_seed(), self._identity()),
        }
        self._numbers = [tf.constant(number, tf.int64) for number in range(self.accumulate)]
        self._waiting: list[Any] = []
        self._unread: list[Logs] = []
        self._full_batch = 0
        self._is_mid_update = False
        self._exchanges = True
        self._lost_updates = self._bad_batches_survived = 0
        if config and config.train.sync_batch_norm:
            for layer in all_layers(self.models):
                if isinstance(layer, keras.layers.BatchNormalization):
                    layer.synchronized = True
        self._prepare()
        optimizer.on_progress_check(self.require_sound_data)
        if config:
            if any(step.name == self.name for step in self._context.steps):
                self.name += str(len(self._context.steps) + 1)
            self._context.steps.append(self)

    def __call__(self, batch: Any) -> Logs:
        self.calls += 1
        if self._context.is_paused:
            return Logs(self)
        if not isinstance(batch, Batch):
            batch = tf.nest.map_structure(_as_tensor, batch)
        if self._splits and self.accumulate > 1:
            self._waiting += _split(batch, self.accumulate)
        else:
            self._waiting.append(batch)
        # The micro-batches wait for each other, since each one's loss may need the divisor of all.
        return self.flush() if len(self._waiting) == self.accumulate else Logs(self)

    def flush(self) -> Logs:
        """Updates from the micro-batches so far, if there are any."""
        if not self._waiting:
            return Logs(self)
        batches, self._waiting = self._waiting, []
        watchdog.arrive()
        self.trace(batches[0])
        self._forward.count(list(zip(batches, self._numbers, strict=False)))
        self._is_mid_update = True
        if self.accumulate == 1:
            summary, host, self.reported = self._update_from_batch(batches[0])
        else:
            numbered = list(zip(batches, self._numbers, strict=False))
            # The last one runs beside the exchange, where that is worth a second trace of the model.
            overlaps = self._cluster.size > 1 and (self.xla or self._cluster.on_gpu) and not self.eager
            last = numbered.pop() if overlaps else ()
            for batch, number in numbered:
                self._add_batch(batch, number)
            summary, host, self.reported = self._update_from_sums(self._sent)(*last)
        self._is_mid_update = False
        layout, microseconds, *flags = host.numpy().tolist()
        self.exchange_seconds = microseconds / 1e6
        if self._flags:
            self._flags.note(flags)
        self._updates += 1
        self.last_logs = Logs(self, self._layouts[layout], summary)
        self._unread.append(self.last_logs)
        if self._updates == 1 or len(self._unread) == _MOST_UNREAD:
            self.require_sound_data()
        return self.last_logs

    def trace(self, batch: Any) -> None:
        """Gets ready for batches like this one, on all ranks. It changes nothing."""
        if self._trainable_changes != TrainableChanges.count:
            self._trainable_changes = TrainableChanges.count
            if trainable_flags(self.models) != self._trainable:
                self._prepare()
        if not self._full_batch:
            self._full_batch = max(self._cluster.gather(int(size_of(batch))))
            failure.advise_on_memory(self._smaller_batch())
        if self._is_new and not self.eager:
            if self.accumulate == 1:
                self.graph = self._update_from_batch.trace(batch).graph
            else:
                self.graph = self._add_batch.trace(batch, self._numbers[0]).graph
            self._is_new = False

    def require_sound_data(self) -> None:
        """Raises for what the updates so far have shown to be wrong with the model or the data."""
        unread, self._unread = self._unread, []
        for logs in unread:
            if logs.faults:
                raise DistampError(logs.faults[0])
            example = logs.bad_example(self.accumulate)
            # A model may fill in missing values itself, and then its updates go through.
            self._bad_batches_survived += bool(example and logs.was_applied)
            if example and not self._bad_batches_survived:
                self._lost_updates += 1
                message = f"{example} {HOLDS_NAN}"
                if self._splits or self._lost_updates > 1:
                    raise DistampError(message)
                if self._cluster.rank == 0:
                    print(f"warning: {message}. A second one will stop the training", file=sys.stderr, flush=True)

    def stop_exchanging(self) -> None:
        """From here on each rank trains alone, which serves only to time it. The flags still travel."""
        self._exchanges = False
        self._prepare()

    def abandon_update(self) -> None:
        """Takes back what the forward passes of an update that cannot be finished have changed."""
        if self._is_mid_update:
            self._sent.state.undo()

    def _smaller_batch(self) -> str:
        """How to make the same update from smaller micro-batches."""
        size = self._full_batch
        parts = next((parts for parts in range(2, size + 1) if size % parts == 0), None)
        if parts is None:
            return "a micro-batch is one example already, so use a smaller model or smaller inputs"
        if self._splits:
            whole = size * self.accumulate * self._cluster.size
            return f"try batch.per_rank={size // parts} batch.global={whole}, which makes the same updates"
        return f"try a batch of {size // parts} with accumulate={self.accumulate * parts}, which makes the same updates"

    def _identity(self) -> object:
        """Tells its random draws from those of the program's other steps, and is the same at each start."""
        return self.name, [tuple(variable.shape) for model in self.models for variable in variables_of(model)]

    def _metrics(self) -> Sequence[keras.Metric]:
        """Those that the loss updates, besides any that a run tracks."""
        return []

    def _report(self) -> Any:
        """Computes `reported` after each update, in the same graph."""
        return {}

    def _prepare(self) -> None:
        """Sets the step up for the variables that are trainable now."""
        self._trainable_changes, self._trainable = TrainableChanges.count, trainable_flags(self.models)
        variables = unique(v for model in self.models for v in variables_of(model) if v.trainable)
        if not variables:
            raise DistampError("the model has no trainable weights; build it, or unfreeze a layer")
        self._update = self.optimizer.join(self.models, variables, self.accumulate)
        self._forward = forward = Forward(
            self._cluster,
            self._loss_and_tallies,
            [*self.models, self.optimizer],
            metrics=self._metrics,
            position=self.optimizer.iterations.value.read_value,
            accumulate=self.accumulate,
            **self._how,
        )
        self.xla, self.eager, self.fuses, self._is_new = forward.xla, forward.eager, forward.fuses, True
        self._layouts: list[Layout] = []
        self._missing: frozenset[int] = frozenset()
        # Batches of all shapes share it, unless it updates pieces, which belong to one trace.
        self._receiver = self._make_receiver if self.optimizer.shards else functools.cache(self._make_receiver)
        self._update_from_batch = forward.compile(lambda batch: self._finish(self._send_batch, batch), xla=False)
        self._add_batch = forward.compile(lambda *each: self._update.accumulate(self._backward(*each)), xla=self.xla)
        self._update_from_sums = functools.cache(
            lambda sent: forward.compile(lambda *last: self._finish(self._send_sums, *last), xla=False)
        )

    def _loss_and_tallies(self, batch: Any) -> tuple[tf.Tensor, dict[str, Any], list[tf.Tensor]]:
        reads = PenaltyReads.count
        result = self._loss_function(batch)
        loss, logged = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not (tf.is_tensor(loss) and isinstance(logged, Mapping)) or "loss" in logged:
            raise DistampError(
                f'the loss function should return a tensor, or a tensor and a dict without "loss", not {result!r:.200}'
            )
        if loss.shape.rank and not loss.shape[:1].is_compatible_with([tf.get_static_value(size_of(batch))]):
            raise DistampError(f"the loss should be a mean or one for each example, but has shape {loss.shape}")
        loss = means.mean(loss) if loss.shape.rank else tf.cast(loss, tf.float32)
        if self._splits and PenaltyReads.count == reads:  # so that no edit of train.py drops a regularizer
            penalties = [each for model in self.models for each in getattr(model, "losses", [])]
            loss = sum((tf.reduce_sum(tf.cast(each, tf.float32)) for each in penalties), start=loss)
        return loss, dict(logged), tallies_of(logged, size_of(batch))

    def _backward(self, batch: Any, number: tf.Tensor | int = 0) -> Gradients:
        # A short batch counts for less, so that every example has the same say on any number of ranks.
        weight = tf.cast(size_of(batch), tf.float32) / self._full_batch
        variables = [tf_variable(variable) for variable in self._update.variables]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            (loss, logged, tallies), state, faults = self._forward(batch, number)
            loss *= weight
            scaled_loss = self.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled_loss, variables)
        if all(gradient is None for gradient in gradients):
            raise DistampError("no variable has a gradient; the loss must depend on the model's output")
        if self._recomputes and not self.eager:
            recompute(scaled_loss, tf.nest.flatten([g for g in gradients if g is not None], expand_composites=True))

        tallies += [tf.cast(fault, tf.float32) for fault in faults.values()]
        extras = [tf.cast(tf.stack(tallies), tf.float64)] if tallies else []
        if (bad := first_bad_example(batch)) is not None:  # in a place of its own, so that the sum keeps it
            place = self._cluster.rank * self.accumulate + number
            extras.append(
                tf.one_hot(place, self._cluster.size * self.accumulate, dtype=tf.float64) * tf.cast(bad, tf.float64)
            )
        result = Gradients.of(gradients, weight, loss, extras)
        has_indices = isinstance(batch, Batch) and batch.indices is not None
        self._missing |= result.missing
        self._sent = _Sent(Layout(tuple(logged), tuple(faults), has_indices), state, self._missing)
        return result

    def _send_batch(self, batch: Any) -> list[tf.Tensor]:
        gradients = self._backward(batch)
        return self._update.send(gradients, self._sent.state)

    def _send_sums(self, *last: Any) -> list[tf.Tensor]:
        if last:
            self._update.accumulate(self._backward(*last))
        return self._update.send(self._update.take_accumulated(), self._sent.state)

    def _make_receiver(self, state: ForwardState, missing: frozenset[int]) -> Callable[..., tf.Tensor]:
        branchless = self.xla or self._cluster.on_gpu
        xla = self.xla or (self.fuses and self._update.gains_from_xla)
        return _part(lambda buckets: self._update.receive(buckets, state, missing, branchless=branchless), xla=xla)

    def _finish(self, send: Callable[..., list[tf.Tensor]], *batch: Any) -> tuple[tf.Tensor, tf.Tensor, Any]:
        """XLA cannot compile a collective, so the exchange runs beside and between the compiled parts."""
        flags = [self._flags.count()] if self._flags else []
        buckets = in_stages(send, *batch) if self.xla and self._cluster.size > 1 else _part(send, xla=self.xla)(*batch)
        layout, state, missing = self._sent
        reduced = self._update.exchange(buckets, alone=not self._exchanges)
        # If a rank is lost, none of the update is made.
        with tf.control_dependencies([*flags, *reduced]), self._update.on_own_shard(alone=not self._exchanges):
            summary = self._receiver(state, missing)(reduced)
        if layout not in self._layouts:
            self._layouts.append(layout)
        is_timed = self._splits and self._cluster.size > 1 and not self._cluster.on_gpu  # the host would wait for a GPU
        with tf.device(HOST):
            microseconds = tf.saturate_cast(_seconds_between(buckets, reduced) * 1e6, tf.int32) if is_timed else 0
            host = tf.concat([[self._layouts.index(layout), microseconds], *flags], axis=0)  # int32, as the flags are
        return summary, host, self._report()


def _part(function: Callable[..., Any], *, xla: bool) -> Callable[..., Any]:
    # Without XLA the parts form one graph, where a bucket leaves while the backward pass goes on.
    return tf.function(function, jit_compile=True, autograph=False) if xla else function


def _as_tensor(value: Any) -> Any:
    return tf.convert_to_tensor(value) if isinstance(value, np.ndarray | np.generic) else value


def _split(batch: Any, count: int) -> list[Any]:
    size = size_of(batch)
    if size % count:
        raise DistampError(f"a batch of {size} cannot be split into {count} micro-batches; give the step a whole one")

    def rows(first: int, part: Any) -> Any:
        return part[first : first + size // count] if getattr(part, "shape", ())[:1] == [size] else part

    return [tf.nest.map_structure(functools.partial(rows, first), batch) for first in range(0, size, size // count)]


def _seconds_between(buckets: Sequence[tf.Tensor], reduced: Sequence[tf.Tensor]) -> tf.Tensor:
    with tf.control_dependencies(buckets):
        ready = _now()
        with tf.control_dependencies(reduced):
            return _now() - ready


def _now() -> tf.Tensor:
    if graphs.is_op_determinism_enabled():  # which forbids TensorFlow's own clock
        return tf.numpy_function(time.time, [], tf.float64)
    return tf.timestamp()
