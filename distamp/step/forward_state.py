"""What a forward pass changes, such as batch norm's statistics: merged over ranks, or undone on a skip."""

import math
from collections.abc import Mapping, Sequence

import tensorflow as tf

from distamp.cluster.collectives import Cluster
from distamp.internals import graphs
from distamp.internals.layers import Variable, tf_variable
from distamp.step.buckets import Buckets
from distamp.step.merging import FIRST, MAX, MEAN, MIN, UPDATES, Candidate

Values = Mapping[int, tf.Tensor]  # by the id of the variable


class ForwardState:
    """Ranks sum how far each variable has moved, so one that has not moved keeps its exact bits."""

    def __init__(self, rules: Sequence[tuple[Candidate, str]], cluster: Cluster, accumulate: int = 1) -> None:
        self._cluster = cluster
        members: dict[tuple[str, tf.DType, bool], list[Variable]] = {}
        for candidate, rule in rules:
            kind = rule, tf.as_dtype(candidate.variable.dtype), candidate.is_metric
            members.setdefault(kind, []).append(candidate.variable)
        with graphs.outside_the_trace():
            self._groups = [_Group(variables, *kind, cluster, accumulate) for kind, variables in members.items()]
        self.size = sum(group.size for group in self._groups)

    def remember(self, before: Values | None = None, when: tf.Tensor | None = None) -> None:
        """Takes the values from `before`, or else the present ones, as those that the update starts from."""
        for group in self._groups:
            values = group.read(before)
            group.kept.assign(values if when is None else tf.where(when, values, group.kept), read_value=False)

    def undo(self) -> None:
        for group in self._groups:
            group.write(group.kept.read_value())

    def changes(self) -> list[tf.Tensor]:
        """In float64, to be summed over the ranks."""
        return [group.change() for group in self._groups]

    def is_finite(self, changes: tf.Tensor) -> tf.Tensor:
        # A metric may be NaN without harm to the model, and an extreme may start at inf.
        parts = [part for group, part in self._split(changes) if not (group.is_metric or group.rule in (MAX, MIN))]
        return tf.math.is_finite(tf.add_n([tf.reduce_sum(part) for part in parts])) if parts else tf.constant(True)

    def settle(self, changes: tf.Tensor, accept: tf.Tensor) -> None:
        for group, change in self._split(changes):
            kept = group.kept.read_value()
            group.write(tf.where(accept, group.merged(kept, change), kept))

    def merge(self, name: str) -> tf.Tensor:
        """Exchanges and settles the changes, where no update carries them. Returns whether they were finite."""
        if not self._groups:
            return tf.constant(True)
        changes = self._cluster.allreduce(tf.concat(self.changes(), axis=0), name)
        self.settle(changes, accept=(finite := self.is_finite(changes)))
        return finite

    def _split(self, changes: tf.Tensor) -> list[tuple[_Group, tf.Tensor]]:
        parts = tf.split(changes, [group.size for group in self._groups]) if self._groups else []
        return list(zip(self._groups, parts, strict=True))


class _Group:
    def __init__(
        self, variables: list[Variable], rule: str, dtype: tf.DType, is_metric: bool, cluster: Cluster, accumulate: int
    ) -> None:
        self._variables, self.rule, self._dtype, self.is_metric = variables, rule, dtype, is_metric
        self._cluster = cluster
        shares = {MEAN: 1 / cluster.size, UPDATES: 1 / (cluster.size * accumulate), FIRST: float(cluster.rank == 0)}
        self._share = shares.get(rule, 1.0)
        self._buckets = Buckets([variable.shape for variable in variables], capacity=math.inf, dtype=dtype)
        self.kept = tf.Variable(self.read(), trainable=False)
        self.size = self.kept.shape[0] * (cluster.size if rule in (MAX, MIN) else 1)

    def read(self, before: Values | None = None) -> tf.Tensor:
        return self._buckets.pack([(before or {}).get(id(v), tf_variable(v)) for v in self._variables])[0]

    def change(self) -> tf.Tensor:
        now = tf.cast(self.read(), tf.float64)
        if self.rule in (MAX, MIN):  # each rank fills a row of its own, and the sum then holds all values
            rows = [self._cluster.rank, self._cluster.size - 1 - self._cluster.rank]
            return tf.reshape(tf.pad(now[None], [rows, [0, 0]]), [-1])
        kept = tf.cast(self.kept, tf.float64)
        return (now - kept if self.is_metric else tf.where(now == kept, tf.zeros_like(now), now - kept)) * self._share

    def merged(self, kept: tf.Tensor, change: tf.Tensor) -> tf.Tensor:
        if self.rule in (MAX, MIN):
            extreme = tf.reduce_max if self.rule == MAX else tf.reduce_min
            value = extreme(tf.reshape(change, [self._cluster.size, -1]), axis=0)
        else:
            value = tf.cast(kept, tf.float64) + change
        return tf.cast(value if self._dtype.is_floating else tf.round(value), self._dtype)

    def write(self, flat: tf.Tensor) -> None:
        self.kept.assign(flat, read_value=False)
        for variable, value in zip(self._variables, self._buckets.unpack([flat]), strict=True):
            tf_variable(variable).assign(value, read_value=False)
