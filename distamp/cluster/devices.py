"""Gives each rank its own GPU and its share of the cores."""

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from distamp.cluster import gpu_support, hardware, native_log, network
from distamp.errors import DistampError

HOST = "/CPU:0"


class Hardware(NamedTuple):
    """What a rank computes on."""

    host: str
    gpu: str | None
    gpus_visible: int
    fast_modes: Sequence[str]  # the half-precision modes that this hardware gains from, the best first
    description: str = "CPU"
    notices: Sequence[str] = ()  # what the user should know of this host at the start


def choose_hardware(local_rank: int, *, asks_nccl: bool) -> Hardware:
    """Pins this rank's GPU, if there is one. With `asks_nccl`, it also finds out which network NCCL takes."""
    host = socket.gethostname()
    listed = hardware.driver_gpus()
    with native_log.captured() as log:  # without a driver, TensorFlow logs an error that is none
        usable = tf.config.list_physical_devices("GPU")
    if listed and not usable:
        gpu_support.require_driver(f"a GPU on {host}")
        raise DistampError(
            f"the driver lists {len(listed)} GPU(s) on {host}, but TensorFlow can use none; run "
            "`distamp setup --cuda`, or set CUDA_VISIBLE_DEVICES=-1 to train on the CPU "
            f"(TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's reasons)\n{log.getvalue()}".strip()
        )
    if not usable:
        return Hardware(host, None, 0, ["bf16"] if hardware.cpu_has_bf16() else [])

    # A scheduler may show each task only its own GPUs, so the local rank can exceed their number.
    index = local_rank % len(usable)
    try:
        tf.config.set_visible_devices(usable[index], "GPU")
        tf.config.experimental.set_memory_growth(usable[index], True)  # NCCL allocates outside TensorFlow
    except RuntimeError:
        raise DistampError("call distamp.init() before making any tensor, data set or model") from None
    details = tf.config.experimental.get_device_details(usable[index])
    name, capability = details.get("device_name"), details.get("compute_capability", gpu_support.OLDEST_GPU)
    gpu_support.require_supported(f"the {name} on {host}", capability)

    notices = [f"NCCL uses {network.nccl_network()}"] if asks_nccl else []
    if gpu_support.compiles_for_minutes(capability):
        notices.append(
            f"TensorFlow has no kernels for the {name}, so the driver compiles them, which can take many minutes; "
            "later runs find them in CUDA_CACHE_PATH (~/.nv/ComputeCache)"
        )
    identity = f"{listed or os.environ.get('CUDA_VISIBLE_DEVICES')}[{index}]"
    description = f"GPU {index}: {name}, compute capability {gpu_support.dotted(capability)}"
    fast_modes = [mode for mode, oldest in (("fp16", (7, 0)), ("bf16", (8, 0))) if capability >= oldest]
    return Hardware(host, identity, len(usable), fast_modes, description, notices)


def check_hardware(ranks: Sequence[Hardware], *, has_nccl: bool) -> None:
    """Refuses a job that would run at a fraction of its speed."""
    without_gpu = [rank for rank, each in enumerate(ranks) if each.gpu is None]
    if len(without_gpu) == len(ranks):
        return
    if without_gpu:
        rank = without_gpu[0]
        raise DistampError(f"rank {rank} on {ranks[rank].host} has no GPU, while others do; ask for one a rank")
    taken = set()
    for each in ranks:
        if (each.host, each.gpu) in taken:
            count = sum(other.host == each.host for other in ranks)
            raise DistampError(
                f"{each.host} has {count} ranks but only {each.gpus_visible} GPU(s) for them; "
                "start one rank a GPU, and use batch.accumulate for a larger batch"
            )
        taken.add((each.host, each.gpu))
    if len(ranks) > 1 and not has_nccl:
        raise DistampError(
            "there are GPUs, but Horovod was built without NCCL; run `distamp setup --cuda`, "
            "or set CUDA_VISIBLE_DEVICES=-1 to train on the CPU"
        )


def notices_of(ranks: Sequence[Hardware]) -> list[str]:
    """Each notice once, with its hosts unless it holds for all."""
    lines = []
    for notice in dict.fromkeys(notice for each in ranks for notice in each.notices):
        hosts = {each.host for each in ranks if notice in each.notices}
        is_everywhere = hosts == {each.host for each in ranks}
        lines.append(notice if is_everywhere else f"on {', '.join(sorted(hosts))}: {notice}")
    return lines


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
