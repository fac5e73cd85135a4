"""Marks the steps in the log of the stand-in for CUDA, and reads from it what each one has asked of its GPU."""

import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple

_KERNEL = re.compile(r"cu(da)?LaunchKernel|cublas(Lt)?\w*(Matmul$|[gG]emm)|cudnn\w*(Execute|Forward|Backward)")
_WAIT = re.compile(r"cu(da)?(Ctx|Device|Stream|Event)Synchronize")


def mark():
    ctypes.CDLL("libcuda.so.1").note(b"step")


class Marks:
    """A hook for train.py."""

    def __init__(self):
        from distamp.run import loop

        # After a slow compilation, the minute's check of the replicas would copy the weights in a counted step.
        loop.CHECK_EVERY = loop.parse_duration("1 hour", ("hours",))

    def after_step(self, run):
        mark()

    def on_eval(self, run, record):
        """The stand-in's sums and counts are all 0, and train.py rightly fails if its last loss is NaN."""
        record["eval"].update(dict.fromkeys(record["eval"], 0))


class Bucket(NamedTuple):
    size: int  # in bytes
    ready_after: int  # the kernels that come before it on the compute stream


class Step(NamedTuple):
    kernels: int
    copies_to_host: int
    waits: int
    buckets: list[Bucket]
    first_stall: int  # the kernels that come before the compute stream first waits for NCCL

    @property
    def backward_end(self):
        return max(bucket.ready_after for bucket in self.buckets)

    @property
    def early_bytes(self):
        """Those that NCCL can send while the backward pass goes on."""
        end = self.backward_end
        return sum(each.size for each in self.buckets if each.ready_after < end) if self.first_stall >= end else 0


def own_log():
    return Path(f"{os.environ['NULL_CUDA_LOG']}.{os.environ.get('OMPI_COMM_WORLD_RANK', 0)}")


def steps_in(text):
    """Those between two marks."""
    return [_step([line.split() for line in part.splitlines()]) for part in re.split(r"(?m)^step\n", text)[1:-1]]


def _step(calls):
    nccl_streams = {call[2] for call in calls if call[0] == "ncclAllReduce"}
    kernels, ready_after, first_stall, recorded, buckets = 0, 0, None, {}, []
    for name, *arguments in calls:
        kernels += bool(_KERNEL.match(name))
        if name == "cudaEventRecord":
            recorded[arguments[0]] = kernels
        elif name == "cudaStreamWaitEvent" and arguments[0] in nccl_streams:
            ready_after = recorded[arguments[1]]
        elif name == "cudaStreamWaitEvent" and first_stall is None:
            first_stall = kernels
        elif name == "ncclAllReduce":
            buckets.append(Bucket(int(arguments[0]), ready_after))
    copies, waits = sum("DtoH" in call[0] for call in calls), sum(bool(_WAIT.match(call[0])) for call in calls)
    return Step(kernels, copies, waits, buckets, kernels if first_stall is None else first_stall)
