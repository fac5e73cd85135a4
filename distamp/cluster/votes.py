"""Lets any rank ask for something that all must then do at the same step."""

from collections.abc import Iterable

import tensorflow as tf

from distamp.cluster.collectives import HOST, Cluster


class Votes:
    """A few flags that are summed on the host, beside each update, so that no device waits for them."""

    def __init__(self, cluster: Cluster, topics: Iterable[str]) -> None:
        self._cluster = cluster
        self._topics = list(topics)
        self._cast = [0.0] * len(self._topics)
        with tf.device(HOST):
            self._ballot = tf.Variable(self._cast, trainable=False)
        self._count_alone = tf.function(self.count, autograph=False)

    def cast(self, topics: Iterable[str]) -> None:
        """Sets what this rank asks for at the next update."""
        wanted = set(topics)
        ballot = [float(topic in wanted) for topic in self._topics]
        if ballot != self._cast:
            self._ballot.assign(ballot)
            self._cast = ballot

    def count(self) -> tf.Tensor:
        """The op that an update runs."""
        with tf.device(HOST):
            ballot = self._ballot.read_value()
            return self._cluster.allreduce(ballot, "votes") if self._topics else ballot

    def read(self, count: tf.Tensor) -> dict[str, int]:
        """The topics that any rank has asked for, each with the number that have."""
        return {topic: int(votes) for topic, votes in zip(self._topics, count.numpy().tolist(), strict=True) if votes}

    def hold(self, topics: Iterable[str]) -> dict[str, int]:
        """A vote of its own, between updates."""
        self.cast(topics)
        result = self.read(self._count_alone())
        self.cast([])
        return result
