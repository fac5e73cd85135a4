"""The training step of both the template's loop and `distamp.compile`."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator
from tensorflow.python.framework.config import is_op_determinism_enabled

from distamp.cluster.collectives import HOST
from distamp.cluster.launch import init
from distamp.cluster.votes import Votes
from distamp.errors import DistampError
from distamp.optim.distributed import DistributedOptimizer, index_gradients
from distamp.optim.inspection import all_layers, random_states, separate_random_streams
from distamp.optim.update import Gradients
from distamp.training.compiled import Compiled
from distamp.training.fused_layers import fused_layers
from distamp.training.synchronized_norm import synchronized, synchronized_among

_DRAWS_PER_UPDATE = 1_000_003


class TrainStep:
    """Call it with each micro-batch; every `optimizer.accumulate`-th call updates the model on all ranks.

    Args:
        loss_function: maps a micro-batch to its mean loss, calling the model with `training=True`.
        xla: compile the work before and after the exchange. None: on a GPU, if all layers allow it.
        eager: compile nothing, for debugging.
        summed: variables, such as a metric's, that `loss_function` adds to and that should count all ranks.
        topics: what ranks may ask for through `votes`. They are counted beside each update, into `carried`.
        report: computes tensors after each update, in the same graph, into `reported`.
        timed: measure `exchange_seconds`.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: DistributedOptimizer,
        loss_function: Callable[[Any], tf.Tensor],
        *,
        xla: bool | None = None,
        eager: bool = False,
        summed: Sequence[keras.Variable] = (),
        topics: Sequence[str] = (),
        report: Callable[[], Any] = dict,
        timed: bool = False,
    ) -> None:
        if not model.trainable_weights:
            raise DistampError("the model has no trainable weights; build it, or unfreeze a layer")
        self.model, self.optimizer = model, optimizer
        self._cluster = init()
        self._layers = all_layers([model])
        self._loss_function = loss_function
        self.votes = Votes(self._cluster, topics)
        self.eager = eager
        if xla is None:
            is_rewritten = tf.config.optimizer.get_experimental_options().get("auto_mixed_precision")  # XLA bypasses it
            xla = self._cluster.on_gpu and not is_rewritten and all(layer.supports_jit for layer in self._layers)
        self._synchronized = synchronized_among(self._layers) if self._cluster.size > 1 else []
        self._norms_name = f"norms{next(self._cluster.serial_numbers)}"
        if xla and self._synchronized and self._cluster.rank == 0:
            print("note: XLA is off, since it cannot compile the allreduce in synchronised batch norm", flush=True)
        self.xla = xla and not eager and not self._synchronized
        # XLA fuses by itself, and an eager step is for reading the layers' own code.
        is_plain = self.xla or eager or os.environ.get("DISTAMP_FUSE_LAYERS") == "0"
        self._fused = [] if is_plain else self._layers
        # The sum of the applied updates' losses. It travels with them, so a NaN loss skips the update.
        self.loss_sum = keras.Variable(0.0, dtype="float32", trainable=False, name="loss_sum")
        self.carried: dict[str, int] = {}
        self.reported = report()
        self._update = optimizer.join([model], model.trainable_weights, averaged=[self.loss_sum], summed=summed)
        # What `keras.random` draws from when a layer gives it no seed is a stream like any other.
        unseeded = global_seed_generator().state
        separate_random_streams([unseeded], self._cluster.rank)
        self._random_keys = [(state, int(state.numpy()[0])) for state in [*random_states(self._layers), unseeded]]
        self._full_batch = 0
        self._is_mid_update = False
        self._held = 0

        # XLA cannot compile a collective, so the exchange sits between two compiled parts.
        branchless = self.xla or self._cluster.on_gpu
        receive = self._part(lambda buckets: self._update.receive(buckets, branchless=branchless))

        def whole(send: Callable[..., list[tf.Tensor]], exchange: Callable[..., Any]) -> Callable[..., Any]:
            def update(*batch: Any) -> Any:
                count, buckets = self.votes.count() if exchange is not list else tf.zeros(len(topics)), send(*batch)
                reduced = exchange(buckets)
                with tf.control_dependencies([count, *reduced]):  # if a rank is lost, none of the update is made
                    receive(reduced)
                return count, _seconds_between(buckets, reduced) if is_timed else 0.0, report()

            return self.compile(update, xla=False)

        is_timed = timed and self._cluster.size > 1
        senders = (self._part(self._send), self._part(self._update.send_held))
        self.update_from_batch, self.update_from_held = (whole(send, self._update.exchange) for send in senders)
        self._alone = [whole(send, list) for send in senders]
        self.hold = self.compile(self._hold, xla=self.xla)
        self._begin_alone = self.compile(self._begin, xla=self.xla)

    def __call__(self, batch: Any) -> bool:
        """Returns whether this call has made an update."""
        if not self._full_batch:
            self._full_batch = max(self._cluster.gather(int(_size_of(batch))))
        self._is_mid_update = True
        if self.optimizer.accumulate == 1:
            self._read(*self.update_from_batch(batch))
            return True
        if not self._held:
            self._begin_alone()
        self.hold(batch)
        self._held += 1
        if self._held == self.optimizer.accumulate:
            self.flush()
        return not self._held

    @property
    def last_learning_rate(self) -> float:
        return float(self._update.last_rate.numpy())

    @property
    def exchange_seconds(self) -> float:
        """How long the last update waited for the sums, once this rank had its gradients ready."""
        return float(self._exchange_seconds)

    @property
    def graph(self) -> tf.Graph:
        """The last trace that has a forward and backward pass."""
        compiled: Any = self.update_from_batch if self.optimizer.accumulate == 1 else self.hold
        return compiled.trace.graph

    def stop_exchanging(self) -> None:
        """From here on each rank trains alone, which serves only to time it."""
        self.update_from_batch, self.update_from_held = self._alone

    def abandon_update(self) -> None:
        """Takes back what the forward passes of an update that cannot be finished have changed."""
        if self._is_mid_update:
            self._update.state.undo()

    def flush(self) -> None:
        """Updates from the micro-batches held so far, if there are any."""
        if self._held:
            self._held = 0
            self._read(*self.update_from_held())

    def compile(self, function: Callable[..., Any], *, xla: bool) -> Callable[..., Any]:
        return function if self.eager else Compiled(function, xla=xla)

    def _part(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Without XLA the parts form one graph, where a bucket leaves while the backward pass goes on.
        return Compiled(function, xla=True).function if self.xla else function

    def _begin(self) -> None:
        self._update.state.remember()
        # Each update starts its random streams from its own number, so a resumed run needs no state for them.
        first_draw = self.optimizer.iterations.value * _DRAWS_PER_UPDATE
        for state, key in self._random_keys:
            state.assign(tf.stack([tf.constant(key, tf.int64), first_draw]))

    def _send(self, batch: Any) -> list[tf.Tensor]:
        self._begin()
        return self._update.send(*self._backward(batch))

    def _hold(self, batch: Any) -> None:
        self._update.hold(*self._backward(batch))

    def _backward(self, batch: Any) -> tuple[Gradients, tf.Tensor]:
        # A short batch counts for less, so that every example has the same say on any number of ranks.
        weight = tf.cast(_size_of(batch), tf.float32) / self._full_batch
        fused = fused_layers(self._fused, on_gpu=self._cluster.on_gpu)
        with tf.GradientTape() as tape, fused, synchronized(self._synchronized, self._cluster, self._norms_name):
            loss = tf.cast(self._loss_function(batch), tf.float32) * weight
            scaled_loss = self.optimizer.scale_loss(loss)
        if loss.shape.rank != 0:
            raise DistampError(f"the loss should be one mean over the batch, but has shape {loss.shape}")
        self.loss_sum.assign_add(loss / self.optimizer.accumulate)
        variables = self._update.variables
        return index_gradients(tape.gradient(scaled_loss, variables), range(len(variables))), weight

    def _read(self, count: tf.Tensor, seconds: tf.Tensor, reported: Any) -> None:
        self.carried, self._exchange_seconds, self.reported = self.votes.read(count), seconds, reported
        self._is_mid_update = False


def _seconds_between(buckets: Sequence[tf.Tensor], reduced: Sequence[tf.Tensor]) -> tf.Tensor:
    """The host learns when the buckets are ready by copying one number, which holds up nothing on the device."""
    number = buckets[-1][0]
    with tf.device(HOST), tf.control_dependencies(buckets):
        with tf.control_dependencies([tf.identity(number)]):
            ready = _now()
        with tf.control_dependencies(reduced):
            return _now() - ready


def _now() -> tf.Tensor:
    if is_op_determinism_enabled():  # which forbids TensorFlow's own clock
        return tf.numpy_function(time.time, [], tf.float64)
    return tf.timestamp()


def _size_of(batch: Any) -> tf.Tensor | int:
    first = next(part for part in tf.nest.flatten(batch) if len(getattr(part, "shape", ())))
    return first.shape[0] or tf.shape(first)[0]
