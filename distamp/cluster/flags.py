"""Lets any rank ask for something that all must then do at the same step."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from distamp.cluster.collectives import Cluster
from distamp.cluster.devices import HOST
from distamp.internals.compiled import Compiled

NAMES = ("log", "check", "eval", "checkpoint", "stop", "finish", "resize", "slow_step", "out_of_data")


class Flags:
    """They are summed from host to host, beside each update, so that no device waits for them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._own: set[str] = set()
        self._counts: dict[str, int] | None = None
        with tf.device(HOST):
            self._variable = tf.Variable([0.0] * len(NAMES), trainable=False)
        self._count_now = Compiled(self.count, xla=False)

    def set(self, names: Iterable[str]) -> None:
        """What this rank asks for from now on."""
        if (own := {*names}) != self._own:
            with tf.device(HOST):  # or the new value would be made on the GPU, and copied back
                self._variable.assign([float(name in own) for name in NAMES])
            self._own = own

    def count(self) -> tf.Tensor:
        """The op that an update runs. It passes the result to `note`.

        It is int32, the one type that TensorFlow keeps on the host when a GPU's function returns it.
        """
        with tf.device(HOST):
            return tf.cast(self._cluster.allreduce(self._variable.read_value(), "flags"), tf.int32)

    def note(self, counts: Sequence[float]) -> None:
        self._counts = {name: int(count) for name, count in zip(NAMES, counts, strict=True) if count}

    @property
    def were_carried(self) -> bool:
        """Whether there has been an update since the last `take`."""
        return self._counts is not None

    def take(self) -> dict[str, int]:
        """The flags that any rank has set, each with the number that have. If no update has carried them, it asks."""
        if self._counts is None:
            self.note(self._count_now().numpy().tolist())
        counts, self._counts = self._counts or {}, None
        return counts

    def exchange(self, names: Iterable[str]) -> dict[str, int]:
        """Sets them and asks at once, between updates."""
        self.set(names)
        self._counts = None
        counts = self.take()
        self.set([])
        return counts
