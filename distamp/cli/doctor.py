"""`distamp doctor`: checks the installation on every rank, then joins the job and measures its allreduce."""

import os
import socket
import statistics
import sys
import time
from typing import TYPE_CHECKING

import distamp
from distamp.cli.installation import Installation
from distamp.cluster import launcher, network
from distamp.cluster.job import JOIN_SECONDS, deadline
from distamp.internals import versions

if TYPE_CHECKING:
    from distamp.cluster.collectives import Cluster

MESSAGE_BYTES = (2**12, 2**16, 2**20, 2**24)  # the last is a full bucket in fp16
REPEATS = 5


def examine() -> None:
    installation = Installation()
    is_first = launcher.launched_as().rank == 0
    if is_first:
        _say(*(f"{name:<14} {fact}" for name, fact in installation.facts.items()))
    if installation.problems:  # joining could crash or hang
        time.sleep(0 if is_first else 5)  # so that rank 0 reports, if it has them too
        sys.exit("\n".join(f"problem on {socket.gethostname()}: {problem}" for problem in installation.problems))

    with deadline(JOIN_SECONDS):
        cluster = distamp.init()
        problems = [
            *_compare_ranks(cluster, installation.facts),
            *_check_infiniband(cluster),
            *_time_allreduce(cluster),
        ]
    if is_first:
        _say("", *[f"problem: {problem}" for problem in problems] or ["no problems found"])
    cluster.gather("rank 0 has reported")
    sys.exit(bool(problems))


def _compare_ranks(cluster: "Cluster", facts: dict[str, str]) -> list[str]:
    hardware = cluster.hardware
    cores = f"{cluster.threads} of {len(os.sched_getaffinity(0))} cores"
    half = f"fast in {' and '.join(hardware.fast_modes)}" if hardware.fast_modes else "no fast half precision"
    line = f"rank {cluster.rank:<9} {hardware.host}, {hardware.description}, {cores}, {half}"
    lines, all_facts, threads = zip(*cluster.gather([line, facts, cluster.threads]), strict=True)
    if cluster.rank == 0:
        _say("", *lines)
    problems: dict[str, str] = {}
    for rank, theirs in enumerate(all_facts):
        for name in (name for name in theirs if theirs[name] != all_facts[0].get(name)):
            problem = f"{name} on rank {rank} is {theirs[name]}, unlike on rank 0; give all hosts one environment"
            problems.setdefault(name, problem)
    if cluster.on_gpu and min(threads) < 2:
        problems["cores"] = "a rank has one core to feed its GPU; pass --bind-to none to mpirun, or -c to srun"
    return list(problems.values())


def _check_infiniband(cluster: "Cluster") -> list[str]:
    uses_nccl = cluster.on_gpu or versions.is_cuda_build()
    found = dict(cluster.gather([cluster.hardware.host, network.infiniband_problem() if uses_nccl else None]))
    return [f"NCCL falls back to TCP on {host}: {problem}" for host, problem in found.items() if problem]


def _time_allreduce(cluster: "Cluster") -> list[str]:
    """On the device and through the op that gradients take."""
    import tensorflow as tf

    if cluster.size == 1:
        _say("", "one rank exchanges nothing; to time the allreduce, run `horovodrun -np 2 distamp doctor`")
        return []
    lines, problems = ["", "allreduce in fp32: message, median time, and bandwidth on each rank's link"], []
    for size in MESSAGE_BYTES:
        with tf.device(cluster.device):
            pattern = tf.cast(tf.range(size // 4) % 7, tf.float32)
            message, seconds = pattern * (cluster.rank + 1), []
            for _ in range(1 + REPEATS):
                started = time.perf_counter()
                total = cluster.allreduce(message, "doctor")
                total[0].numpy()  # waits for a GPU
                seconds.append(time.perf_counter() - started)
            is_right = bool(tf.reduce_all(total == pattern * (cluster.size * (cluster.size + 1) // 2)))
        if wrong := [rank for rank, right in enumerate(cluster.gather(is_right)) if not right]:
            problems.append(f"rank {wrong[0]} got a wrong sum of {size} bytes; have its host's hardware checked")
        median = statistics.median(seconds[1:])
        sent = 2 * size * (cluster.size - 1) / cluster.size  # by each rank of a ring
        lines.append(f"{size // 1024:>10,} KiB {median * 1000:>9.2f} ms {sent * 8 / median / 1e9:>9.2f} Gbit/s")
    if cluster.rank == 0:
        _say(*lines)
    return problems


def _say(*lines: str) -> None:
    print("".join(f"{line}\n" for line in lines), end="", flush=True)
