"""Gives each rank its own GPU and its share of the cores."""

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from distamp.cluster import hardware, native_log
from distamp.errors import DistampError


class Seat(NamedTuple):
    """Where a rank computes."""

    host: str
    gpu: str | None
    gpus_visible: int
    fast_modes: Sequence[str]  # the half-precision modes that this hardware gains from, the best first
    description: str = "CPU"


def take_seat(local_rank: int) -> Seat:
    host = socket.gethostname()
    listed = hardware.driver_gpus()
    with native_log.captured() as log:  # without a driver, TensorFlow logs an error that is none
        usable = tf.config.list_physical_devices("GPU")
    if listed and not usable:
        raise DistampError(
            f"the driver lists {len(listed)} GPU(s) on {host}, but TensorFlow can use none; run "
            "`distamp setup --cuda`, or set CUDA_VISIBLE_DEVICES=-1 to train on the CPU "
            f"(TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's reasons)\n{log.getvalue()}".strip()
        )
    if not usable:
        return Seat(host, None, 0, ["bf16"] * hardware.cpu_has_bf16())

    # A scheduler may show each task only its own GPUs, so the local rank can exceed their number.
    index = local_rank % len(usable)
    try:
        tf.config.set_visible_devices(usable[index], "GPU")
        tf.config.experimental.set_memory_growth(usable[index], True)  # NCCL allocates outside TensorFlow
    except RuntimeError:
        raise DistampError("call distamp.init() before making any tensor, data set or model") from None
    details = tf.config.experimental.get_device_details(usable[index])
    capability = tuple(details.get("compute_capability", (0, 0)))
    identity = f"{listed or os.environ.get('CUDA_VISIBLE_DEVICES')}[{index}]"
    description = f"GPU {index}: {details.get('device_name')}, compute capability {capability[0]}.{capability[1]}"
    fast_modes = ["fp16"] * (capability >= (7, 0)) + ["bf16"] * (capability >= (8, 0))
    return Seat(host, identity, len(usable), fast_modes, description)


def check_seats(seats: Sequence[Seat], *, has_nccl: bool) -> None:
    """Refuses a job that would run at a fraction of its speed."""
    without_gpu = [rank for rank, seat in enumerate(seats) if seat.gpu is None]
    if len(without_gpu) == len(seats):
        return
    if without_gpu:
        rank = without_gpu[0]
        raise DistampError(f"rank {rank} on {seats[rank].host} has no GPU, while others do; ask for one a rank")
    taken = set()
    for seat in seats:
        if (seat.host, seat.gpu) in taken:
            ranks = sum(other.host == seat.host for other in seats)
            raise DistampError(
                f"{seat.host} has {ranks} ranks but only {seat.gpus_visible} GPU(s) for them; "
                "start one rank a GPU, and use batch.accumulate for a larger batch"
            )
        taken.add((seat.host, seat.gpu))
    if len(seats) > 1 and not has_nccl:
        raise DistampError(
            "there are GPUs, but Horovod was built without NCCL; run `distamp setup --cuda`, "
            "or set CUDA_VISIBLE_DEVICES=-1 to train on the CPU"
        )


def share_cores(cores_of_local_ranks: Sequence[set[int]]) -> int:
    """Sizes TensorFlow's thread pools, each of which would otherwise take the whole machine."""
    mine = os.sched_getaffinity(0)
    threads = max(len(mine) // sum(bool(cores & mine) for cores in cores_of_local_ranks), 1)
    pools = tf.config.threading
    with contextlib.suppress(RuntimeError):  # TensorFlow is running already, and keeps its pools
        if not (pools.get_intra_op_parallelism_threads() or "TF_NUM_INTRAOP_THREADS" in os.environ):
            pools.set_intra_op_parallelism_threads(threads)
        if not (pools.get_inter_op_parallelism_threads() or "TF_NUM_INTEROP_THREADS" in os.environ):
            pools.set_inter_op_parallelism_threads(min(threads, 4))
    return threads
