"""The joined job, and the ways its ranks talk. Every rank must make each call, in the same order."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import horovod.tensorflow as hvd
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from distamp.cluster.devices import HOST, Hardware
from distamp.errors import DistampError
from distamp.internals.allreduce import named_gather, named_sum


def gather(value: Any) -> list[Any]:
    """Each rank's JSON-compatible value, in rank order."""
    line = np.frombuffer(json.dumps(value).encode() + b"\n", np.uint8)
    with tf.device(HOST):
        lines = hvd.allgather(tf.constant(line)).numpy().tobytes()
    return [json.loads(line) for line in lines.splitlines()]


@dataclass(frozen=True)
class Cluster:
    rank: int
    size: int
    local_rank: int
    on_gpu: bool
    threads: int
    hardware: Hardware
    fast_modes: Sequence[str]  # those that every rank gains from
    serial_numbers: Iterator[int] = field(default_factory=itertools.count, repr=False)  # for naming collectives

    gather = staticmethod(gather)

    @property
    def device(self) -> str:
        return "/GPU:0" if self.on_gpu else HOST

    def allreduce(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        """The sum over ranks, as an op for a graph. Ranks pair their ops by `name`."""
        if self.size == 1:
            return tensor
        return named_sum(tensor, name)

    def allgather(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        """All ranks' rows in rank order, likewise. Each rank may have another number of them."""
        return tensor if self.size == 1 else named_gather(tensor, name)

    def sum(self, values: npt.ArrayLike) -> npt.NDArray[np.float64]:
        """The sum over ranks, on the host and in float64."""
        with tf.device(HOST):
            return np.asarray(self.allreduce(tf.constant(np.asarray(values, np.float64)), "host_sum"))

    def on_rank_0(self, action: Callable[[], Any]) -> Any:
        """Does it there, and gives all ranks its JSON-compatible result or its DistampError."""
        result = problem = None
        if self.rank == 0:
            try:
                result = action()
            except DistampError as error:
                problem = str(error)
        result, problem = gather([result, problem])[0]
        if problem:
            raise DistampError(problem)
        return result

    def record_timeline(self, path: Path | None) -> None:
        """Starts Horovod's trace of its collectives, which rank 0 writes, or with None ends it."""
        hvd.start_timeline(str(path)) if path else hvd.stop_timeline()

    def heartbeat(self, status: list[int]) -> list[list[int]]:
        """Each rank's status. The one call that another thread may make."""
        # Outside a graph, Horovod pairs ops by their kind, and nothing else uses this kind.
        with tf.device(HOST):
            return hvd.grouped_allgather([tf.constant([status], tf.int64)])[0].numpy().tolist()

    def broadcast(self, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """Rank 0's array, of the shape and type of this one. It travels as bytes, so any type will do."""
        with tf.device(HOST):
            received = hvd.broadcast(tf.constant(as_bytes(array)), root_rank=0)
        return np.asarray(received).view(array.dtype).reshape(array.shape)


def as_bytes(array: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
