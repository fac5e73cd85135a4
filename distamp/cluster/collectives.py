"""The joined job, and the ways its ranks talk. Every rank must make each call, in the same order."""

import json
from dataclasses import dataclass
from typing import Any

import horovod.tensorflow as hvd
import numpy as np
import numpy.typing as npt
import tensorflow as tf

HOST = "/CPU:0"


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
    fast_mode: str  # the precision that `auto` stands for

    gather = staticmethod(gather)

    @property
    def device(self) -> str:
        return "/GPU:0" if self.on_gpu else HOST

    def allreduce(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        """The sum over ranks, as an op for a graph. Ranks pair their ops by `name`."""
        if self.size == 1:
            return tensor
        return hvd.mpi_ops._allreduce(tensor, name=name, op=hvd.Sum, ignore_name_scope=True)

    def sum(self, values: npt.ArrayLike) -> npt.NDArray[np.float64]:
        """The sum over ranks, on the host and in float64."""
        with tf.device(HOST):
            return np.asarray(self.allreduce(tf.constant(np.asarray(values, np.float64)), "host_sum"))

    def broadcast(self, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """Rank 0's array, of the shape and type of this one. It travels as bytes, so any type will do."""
        with tf.device(HOST):
            received = hvd.broadcast(tf.constant(as_bytes(array)), root_rank=0).numpy()
        return np.asarray(received).view(array.dtype).reshape(array.shape)


def as_bytes(array: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
