"""One update, from this rank's gradients to the same new weights on every rank."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from distamp.cluster.collectives import Cluster
from distamp.optim.buckets import Buckets
from distamp.optim.forward_state import ForwardState
from distamp.optim.inspection import tf_variable
from distamp.precision.loss_scale import LossScale

_WIRE_TYPES = {"fp16": tf.float16, "fp32": tf.float32}

# The gradients of the variables that have one, by the variable's index.
Gradients = dict[int, tf.Tensor]


class Update:
    """`send`, `exchange` and `receive`, in that order. The outer two may be compiled by XLA.

    A micro-batch's `weight` is its size relative to a full one. Its gradients come multiplied by that
    weight and by the loss scale.
    """

    def __init__(
        self,
        cluster: Cluster,
        optimizer: keras.Optimizer,
        variables: Sequence[keras.Variable],
        state: ForwardState,
        *,
        loss_scale: LossScale,
        steps: keras.Variable,
        skipped_steps: keras.Variable,
        wire: str,
        accumulate: int,
        kept: Sequence[tuple[keras.Variable, tf.Variable]],
    ) -> None:
        self._kept = kept
        self.state = state
        self.variables = list(variables)
        self._cluster = cluster
        self._optimizer = optimizer
        self._loss_scale = loss_scale
        self._steps = steps
        self._skipped_steps = skipped_steps
        self._wire_type = _WIRE_TYPES[wire]
        self._name = f"update{next(cluster.serial_numbers)}"
        # A variable: TensorFlow would work out an allreduce of constants once, ahead of the step.
        self._share = tf.Variable(1 / (cluster.size * accumulate), trainable=False)
        self._sums = [tf.Variable(tf.zeros(v.shape), trainable=False) for v in variables if accumulate > 1]
        self._summed: set[int] = set()
        self.held_weight = tf.Variable(0.0, trainable=False)
        self.last_rate = tf.Variable(0.0, trainable=False)
        self._sent: list[int] = []

    def hold(self, gradients: Gradients, weight: tf.Tensor | float) -> None:
        """Adds a micro-batch to the sums, in fp32."""
        for index, gradient in gradients.items():
            self._sums[index].assign_add(gradient, read_value=False)
        self._summed.update(gradients)
        self.held_weight.assign_add(weight)

    def send_held(self) -> list[tf.Tensor]:
        sums = {index: self._sums[index] for index in sorted(self._summed)}
        buckets = self.send({i: total.read_value() for i, total in sums.items()}, self.held_weight.read_value())
        for total in [*sums.values(), self.held_weight]:
            total.assign(tf.zeros(total.shape), read_value=False)
        return buckets

    def send(self, gradients: Gradients, weight: tf.Tensor | float) -> list[tf.Tensor]:
        """The buckets of gradients, then one of the small things that travel with them."""
        self._sent = list(gradients)
        # Divided first, so that the sum cannot overflow; still scaled, so that the cast loses nothing small.
        flat = self._buckets().pack(list(gradients.values()))
        buckets = [tf.cast(bucket * self._share, self._wire_type) for bucket in flat]
        # All use rank 0's rate, since a callback that sees only its own rank's loss may have changed it.
        rate = self._learning_rate() if self._cluster.rank == 0 else 0.0
        return [*buckets, tf.concat([[weight * self._share, rate], self.state.changes()], axis=0)]

    def exchange(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [self._cluster.allreduce(bucket, f"{self._name}_bucket{i}") for i, bucket in enumerate(buckets)]

    def receive(self, buckets: Sequence[tf.Tensor], *, branchless: bool) -> None:
        mean_weight, rate, changes = buckets[-1][0], buckets[-1][1], buckets[-1][2:]
        unscale = 1 / (self._loss_scale.value.value * mean_weight)
        flat = [tf.cast(bucket, tf.float32) * unscale for bucket in buckets[:-1]]
        # An inf or NaN on any rank is in the sum that all now hold, so they agree without another word.
        # Testing the norm also catches a finite gradient whose square would overflow in clipping or Adam.
        squared_norm = 2 * tf.add_n([tf.nn.l2_loss(bucket) for bucket in flat])
        finite = tf.math.is_finite(squared_norm) & self.state.is_finite(changes)

        variables = [self.variables[index] for index in self._sent]
        if copies := {id(variable): copy for variable, copy in self._kept}:
            for variable, gradient in zip(variables, self._buckets().unpack(flat), strict=True):
                copies[id(variable)].assign(gradient)
        (_select if branchless else _branch)(
            finite,
            lambda: self._apply(self._buckets().unpack(flat), variables, rate),
            [*self.variables, *self._optimizer.variables],
        )
        self.state.settle(changes, accept=finite)
        self._loss_scale.update(finite)
        self.last_rate.assign(rate)
        self._steps.assign_add(1)
        self._skipped_steps.assign_add(tf.cast(~finite, tf.int64))

    def _buckets(self) -> Buckets:
        return Buckets([self.variables[index].shape for index in self._sent])

    def _learning_rate(self) -> tf.Tensor:
        return tf.cast(learning_rate_at(self._optimizer, self._steps), tf.float32)

    def _apply(self, gradients: list[tf.Tensor], variables: list[keras.Variable], rate: tf.Tensor) -> None:
        own_rate = self._optimizer._learning_rate
        if isinstance(own_rate, keras.Variable):
            own_rate.assign(rate)
        else:
            self._optimizer.learning_rate = lambda: rate
        try:
            self._optimizer.apply(gradients, variables)
        finally:
            if not isinstance(own_rate, keras.Variable):
                self._optimizer.learning_rate = own_rate


def learning_rate_at(optimizer: keras.Optimizer, steps: keras.Variable) -> tf.Tensor | keras.Variable:
    """A schedule follows all steps, whereas the optimizer's own count leaves out the skipped ones."""
    rate = optimizer._learning_rate
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    return rate(steps.value.read_value()) if is_schedule else optimizer.learning_rate


def _select(condition: tf.Tensor, change: Callable[[], None], touched: Sequence[keras.Variable]) -> None:
    """Makes the change, and takes it back unless `condition`. A GPU would wait for the host at a branch."""
    variables = [tf_variable(variable) for variable in touched]
    before = [variable.read_value() for variable in variables]
    change()
    for variable, value in zip(variables, before, strict=True):
        variable.assign(tf.where(condition, variable, value), read_value=False)


def _branch(condition: tf.Tensor, change: Callable[[], None], touched: Sequence[keras.Variable]) -> None:
    """On the CPU a branch is free, and spares a copy of every variable."""
    tf.cond(condition, change, lambda: None)
