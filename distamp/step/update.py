"""One update, from this rank's gradients to the same new weights on every rank."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from distamp.cluster.collectives import Cluster
from distamp.errors import DistampError
from distamp.internals import graphs
from distamp.internals.layers import Variable, tf_variable
from distamp.internals.optimizers import is_elementwise, parts_of, rate_setting
from distamp.step import rows
from distamp.step.buckets import Buckets
from distamp.step.forward_state import ForwardState

if TYPE_CHECKING:
    from distamp.step.optimizer import DistributedOptimizer

_WIRE_TYPES = {"fp16": tf.float16, "fp32": tf.float32}
LARGE_VARIABLE = 2**15  # elements


@dataclasses.dataclass(frozen=True)
class Gradients:
    """Of one micro-batch or the sum of several, times `weight` and the loss scale.

    `tallies` are float64 numbers that travel with them and are summed too: the weight, which is the batch's size
    relative to a full one; the loss times that; for each variable whether it has a gradient; and the caller's own.
    """

    tensors: list[rows.Gradient]
    tallies: tf.Tensor

    @classmethod
    def of(
        cls,
        gradients: Sequence[rows.Gradient],
        weight: tf.Tensor | float,
        loss: tf.Tensor | float = 0.0,
        extras: Sequence[tf.Tensor] = (),
    ) -> "Gradients":
        tensors = [g if isinstance(g, tf.IndexedSlices | None) else tf.convert_to_tensor(g) for g in gradients]
        present = tf.constant([float(tensor is not None) for tensor in tensors], tf.float64)
        return cls(tensors, tf.concat([tf.cast(tf.stack([weight, loss]), tf.float64), present, *extras], axis=0))

    @property
    def missing(self) -> frozenset[int]:
        return frozenset(index for index, tensor in enumerate(self.tensors) if tensor is None)


class Update:
    """`send`, `exchange`, and `receive` inside `on_own_shard`. XLA may compile `send` and `receive`."""

    def __init__(
        self, cluster: Cluster, optimizer: "DistributedOptimizer", variables: Sequence[Variable], accumulate: int
    ) -> None:
        self.variables = list(variables)
        self._cluster, self._optimizer = cluster, optimizer
        self._name = f"update{next(cluster.serial_numbers)}"
        self._tables: list[int] = []  # the variables whose gradients travel as rows
        self._buckets: Buckets | None = None  # for the others; the first gradients show which those are
        # A variable: TensorFlow would work out a collective of constants once, ahead of the step.
        self._share = tf.Variable(1 / (cluster.size * accumulate), trainable=False)
        self._sums = [tf.Variable(tf.zeros(v.shape), trainable=False) for v in variables if accumulate > 1]
        self._tallies: tf.Variable | None = None

    @property
    def gains_from_xla(self) -> bool:
        """On the CPU, XLA unscales, decays and updates in half the time, but takes a while to compile each variable."""
        is_ours = all(map(is_elementwise, parts_of(self._optimizer.inner_optimizer)))
        is_large = sum(math.prod(variable.shape) for variable in self.variables) >= LARGE_VARIABLE * len(self.variables)
        return is_ours and is_large and not any(variable.constraint for variable in self.variables)

    def accumulate(self, gradients: Gradients) -> None:
        """Adds a micro-batch to the sums, in fp32."""
        if self._tallies is None:
            with graphs.outside_the_trace():
                self._tallies = tf.Variable(tf.zeros(gradients.tallies.shape, tf.float64), trainable=False)
        if self._tallies.shape != gradients.tallies.shape:
            raise DistampError("with accumulation, the loss must log the same names for every batch")
        for total, tensor in zip([*self._sums, self._tallies], [*gradients.tensors, gradients.tallies], strict=True):
            if tensor is not None:
                total.assign_add(tf.convert_to_tensor(tensor), read_value=False)

    def take_accumulated(self) -> Gradients:
        assert self._tallies is not None
        *tensors, tallies = (total.read_value() for total in [*self._sums, self._tallies])
        for total in [*self._sums, self._tallies]:
            total.assign(tf.zeros(total.shape, total.dtype), read_value=False)
        return Gradients(tensors, tallies)

    def send(self, gradients: Gradients, state: ForwardState) -> list[tf.Tensor]:
        """Two tensors for each table, the buckets of other gradients, then the small things that travel with them."""
        if self._buckets is None:
            self._tables = rows.choose_tables(self._cluster, gradients.tensors, self.variables)
            self._buckets = Buckets([variable.shape for variable in self._but_tables(self.variables)])
        tables = [part for i in self._tables for part in rows.as_rows(gradients.tensors[i], self.variables[i])]
        # Every variable has its place on every rank, since another rank may have a gradient that this one lacks.
        pairs = self._but_tables(list(zip(gradients.tensors, self.variables, strict=True)))
        flat = self._buckets.pack([tf.zeros(v.shape) if g is None else tf.convert_to_tensor(g) for g, v in pairs])
        # Divided first, so that the sum cannot overflow; still scaled, so that the cast loses nothing small.
        buckets = [tf.cast(bucket * self._share, _WIRE_TYPES[self._optimizer.wire]) for bucket in flat]
        # All use rank 0's rate, since a callback that sees only its own rank's loss may have changed it.
        rate = tf.cast(self._optimizer.learning_rate, tf.float32) if self._cluster.rank == 0 else 0 * self._share
        small = tf.concat([[tf.cast(rate, tf.float64)], gradients.tallies, *state.changes()], axis=0)
        return [*tables, *buckets, small]

    def exchange(self, sent: Sequence[tf.Tensor], *, alone: bool = False) -> list[tf.Tensor]:
        """A dense sum for each table, and one for each bucket. To leave the other ranks out serves only for timing."""
        cluster = dataclasses.replace(self._cluster, size=1) if alone else self._cluster
        tables = []
        for position, index in enumerate(self._tables):
            numbers, values = sent[2 * position : 2 * position + 2]
            numbers += tf.cast(self._share < 0, tf.int64)  # which adds nothing, but is no constant
            count = self.variables[index].shape[0]
            numbers, values = rows.sum_rows(
                cluster, numbers, values * self._share, count, f"{self._name}_table{position}"
            )
            tables.append(tf.math.unsorted_segment_sum(values, numbers, count))
        buckets = sent[2 * len(tables) :]
        return [*tables, *(buckets if alone else self._sum(buckets))]

    def _sum(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """A GPU computes on while the deferred buckets travel. It waits for them all with the last two."""
        names = [f"{self._name}_bucket{i}" for i in range(len(buckets))]
        count = max(len(buckets) - 2, 0) if self._cluster.on_gpu else 0
        early = [self._cluster.allreduce(buckets[i], f"{names[i]}_deferred") for i in range(count)]
        with tf.control_dependencies([*early, *buckets] if early else []):
            last = [self._cluster.allreduce(buckets[i], names[i]) for i in range(count, len(buckets))]
        with tf.control_dependencies(last):  # no kernel may read a deferred sum before that wait
            return [*map(tf.identity, early), *last]

    def receive(
        self, buckets: Sequence[tf.Tensor], state: ForwardState, missing: frozenset[int], *, branchless: bool
    ) -> tf.Tensor:
        """Returns whether it was applied, the learning rate, the weight, the weighted loss, and the caller's tallies.

        `missing` are the variables for which this rank may have had no gradient.
        """
        optimizer, count = self._optimizer, len(self.variables)
        sizes = [3, count, buckets[-1].shape[0] - 3 - count - state.size, state.size]
        head, present, extras, changes = tf.split(buckets[-1], sizes)
        rate, weight, loss = tf.unstack(tf.cast(head, tf.float32))
        unscale = 1 / (optimizer.loss_scale.value * weight * self._share)
        flat = [tf.cast(bucket, tf.float32) for bucket in buckets[:-1]]
        # An inf or NaN on any rank is in the sum that all now hold, so they agree without another word.
        # Testing the norm also catches a finite gradient whose square would overflow in clipping or Adam.
        squared_norm = 2 * tf.add_n([tf.nn.l2_loss(bucket) for bucket in flat]) * unscale * unscale
        finite = tf.math.is_finite(squared_norm + loss) & state.is_finite(changes)

        if copies := {id(variable): copy for variable, copy in optimizer.kept_gradients}:
            for variable, gradient in zip(self.variables, self._unpack(flat, unscale), strict=True):
                if id(variable) in copies:
                    copies[id(variable)].assign(gradient)

        def apply() -> None:
            # As in Keras, a variable without a gradient on any rank gets no decay and no momentum either.
            idle = [(present[i] == 0, optimizer.with_slots(self.variables[i])) for i in sorted(missing)]
            # They are unscaled only here, so that XLA need not store the result.
            _undoing(idle, lambda: self._apply(self._unpack(flat, unscale), rate))

        if branchless:  # a GPU would wait for the host at a branch
            _undoing([(~finite, [*self.variables, *optimizer.inner_optimizer.variables])], apply)
        else:  # on the CPU a branch is free, and spares a copy of every variable
            tf.cond(finite, apply, lambda: None)
        state.settle(changes, accept=finite)
        optimizer.count_update(finite, has_statistics=state.size > 0)
        return tf.concat([[tf.cast(finite, tf.float64)], head, extras], axis=0)

    @contextlib.contextmanager
    def on_own_shard(self, *, alone: bool = False) -> Iterator[None]:
        """A sharded optimizer updates this rank's pieces. Afterwards, each rank gets those of the others."""
        if not (shards := self._optimizer.shards):
            yield
            return
        with shards.standing_in():
            yield
            own = shards.pack(self.variables)
        if not alone:
            shards.unpack(self._cluster.allgather(own, f"{self._name}_weights"), self.variables)

    def _but_tables(self, things: Sequence[Any]) -> list[Any]:
        return [thing for index, thing in enumerate(things) if index not in self._tables]

    def _unpack(self, flat: Sequence[tf.Tensor], unscale: tf.Tensor) -> list[tf.Tensor]:
        assert self._buckets
        unscaled = [each * unscale for each in flat]
        gradients = self._buckets.unpack(unscaled[len(self._tables) :])
        for index, table in zip(self._tables, unscaled, strict=False):
            gradients.insert(index, table)
        return gradients

    def _apply(self, gradients: list[tf.Tensor], rate: tf.Tensor) -> None:
        inner, shards = self._optimizer.inner_optimizer, self._optimizer.shards
        own_rate = rate_setting(inner)
        if isinstance(own_rate, keras.Variable):
            own_rate.assign(rate)
        else:
            inner.learning_rate = lambda: rate
        try:
            (shards or inner).apply(gradients, self.variables)
        finally:
            if not isinstance(own_rate, keras.Variable):
                inner.learning_rate = own_rate


def _undoing(groups: Sequence[tuple[tf.Tensor, Sequence[Variable]]], change: Callable[[], None]) -> None:
    """Makes the change, and takes it back in each group of variables whose condition is true."""
    before = [(undo, v, v.read_value()) for undo, variables in groups for v in map(tf_variable, variables)]
    change()
    for undo, variable, value in before:
        variable.assign(tf.where(undo, value, variable), read_value=False)
