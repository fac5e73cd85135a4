"""The training step of both the template's loop and `distamp.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from distamp.cluster.launch import init
from distamp.cluster.votes import Votes
from distamp.errors import DistampError
from distamp.optim.distributed import DistributedOptimizer, index_gradients
from distamp.optim.inspection import all_layers
from distamp.optim.update import Gradients
from distamp.training.compiled import Compiled
from distamp.training.fused_layers import fused_layers


class TrainStep:
    """Call it with each micro-batch; every `optimizer.accumulate`-th call updates the model on all ranks.

    Args:
        loss_function: maps a micro-batch to its mean loss, calling the model with `training=True`.
        xla: compile the work before and after the exchange. None: on a GPU, if all layers allow it.
        eager: compile nothing, for debugging.
        summed: variables, such as a metric's, that `loss_function` adds to and that should count all ranks.
        votes: counted beside each update, into `carried`.
        report: computes tensors after each update, in the same graph, into `reported`.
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
        votes: Votes | None = None,
        report: Callable[[], Any] = dict,
    ) -> None:
        if not model.trainable_weights:
            raise DistampError("the model has no trainable weights; build it, or unfreeze a layer")
        self.model, self.optimizer = model, optimizer
        self._cluster = init()
        self._layers = all_layers([model])
        self._loss_function = loss_function
        self._votes = votes
        self.eager = eager
        if xla is None:
            xla = self._cluster.on_gpu and all(layer.supports_jit for layer in self._layers)
        self.xla = xla and not eager
        # The sum of the applied updates' losses. It travels with them, so a NaN loss skips the update.
        self.loss_sum = keras.Variable(0.0, dtype="float32", trainable=False, name="loss_sum")
        self.carried: dict[str, int] = {}
        self.reported = report()
        self._update = optimizer.join([model], model.trainable_weights, averaged=[self.loss_sum], summed=summed)
        self._full_batch = 0
        self._held = 0

        # XLA cannot compile a collective, so the exchange sits between two compiled parts.
        branchless = self.xla or self._cluster.on_gpu
        receive = self._part(lambda buckets: self._update.receive(buckets, branchless=branchless))

        def whole(send: Callable[..., list[tf.Tensor]]) -> Callable[..., Any]:
            def update(*batch: Any) -> Any:
                count = votes.count() if votes else None
                receive(self._update.exchange(send(*batch)))
                return count, report()

            return self.compile(update, xla=False)

        self.update_from_batch = whole(self._part(self._send))
        self.update_from_held = whole(self._part(self._update.send_held))
        self.hold = self.compile(self._hold, xla=self.xla)
        self._remember = self.compile(self._update.state.remember, xla=self.xla)

    def __call__(self, batch: Any) -> bool:
        """Returns whether this call has made an update."""
        if not self._full_batch:
            self._full_batch = max(self._cluster.gather(int(_size_of(batch))))
        if self.optimizer.accumulate == 1:
            self._read(*self.update_from_batch(batch))
            return True
        if not self._held:
            self._remember()
        self.hold(batch)
        self._held += 1
        if self._held == self.optimizer.accumulate:
            self.flush()
        return not self._held

    @property
    def last_learning_rate(self) -> float:
        return float(self._update.last_rate.numpy())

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

    def _send(self, batch: Any) -> list[tf.Tensor]:
        self._update.state.remember()
        return self._update.send(*self._backward(batch))

    def _hold(self, batch: Any) -> None:
        self._update.hold(*self._backward(batch))

    def _backward(self, batch: Any) -> tuple[Gradients, tf.Tensor]:
        # A short batch counts for less, so that every example has the same say on any number of ranks.
        weight = tf.cast(_size_of(batch), tf.float32) / self._full_batch
        # XLA fuses by itself.
        with tf.GradientTape() as tape, fused_layers([] if self.xla else self._layers):
            loss = tf.cast(self._loss_function(batch), tf.float32) * weight
            scaled_loss = self.optimizer.scale_loss(loss)
        if loss.shape.rank != 0:
            raise DistampError(f"the loss should be one mean over the batch, but has shape {loss.shape}")
        self.loss_sum.assign_add(loss / self.optimizer.accumulate)
        variables = self._update.variables
        return index_gradients(tape.gradient(scaled_loss, variables), range(len(variables))), weight

    def _read(self, count: tf.Tensor | None, reported: Any) -> None:
        self.reported = reported
        if self._votes:
            self.carried = self._votes.read(count)


def _size_of(batch: Any) -> tf.Tensor | int:
    first = next(part for part in tf.nest.flatten(batch) if len(getattr(part, "shape", ())))
    return first.shape[0] or tf.shape(first)[0]
