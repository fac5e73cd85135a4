"""Which network NCCL takes between hosts. It falls back from InfiniBand to TCP without a word."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

ADAPTERS = Path("/sys/class/infiniband")
_PROBE = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).ncclCommInitAll(ctypes.byref(ctypes.c_void_p()), 1, None)"
_PROBE_SETTINGS = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET",
    "NCCL_DEBUG_FILE": "/dev/stdout",
    "NCCL_RAS_ENABLE": "0",  # or the probe would take the port of the job's own RAS
}
_PROBE_SECONDS = 60
_NAMES = {"IB": "InfiniBand or RoCE", "Socket": "TCP"}


def nccl_network() -> str:
    """NCCL says so only in its log, so a process of its own starts it, and the job's log stays as the user set it.

    Call it before this process takes its GPU, which may admit only one.
    """
    library = next((found.path for found in psutil.Process().memory_maps() if "/libnccl.so" in found.path), None)
    probe = [sys.executable, "-c", _PROBE, library or "libnccl.so.2"]
    try:
        log = subprocess.run(
            probe, env=os.environ | _PROBE_SETTINGS, capture_output=True, timeout=_PROBE_SECONDS
        ).stdout
    except subprocess.TimeoutExpired as error:
        log = error.stdout or b""
    chosen = re.search(r"Using network (.+)", log.decode(errors="replace"))
    if not chosen:
        return "a network that it did not name (NCCL_DEBUG=INFO shows it)"
    name = _NAMES.get(chosen[1], chosen[1])
    problem = infiniband_problem() if name == "TCP" else None
    return f"{name}, because {problem}" if problem else name


def infiniband_problem() -> str | None:
    """Why NCCL cannot use an adapter whose link is up, with the fix."""
    up = sorted({state.parents[2].name for state in ADAPTERS.glob("*/ports/*/state") if "ACTIVE" in state.read_text()})
    if not up or os.environ.get("NCCL_IB_DISABLE") == "1":
        return None
    install = "install Debian's libibverbs1 and ibverbs-providers, or rdma-core"
    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return f"InfiniBand ({', '.join(up)}) is up, but libibverbs is missing; {install}"
    count = ctypes.c_int()
    verbs.ibv_get_device_list(ctypes.byref(count))
    if count.value:
        return None
    return (
        f"InfiniBand ({', '.join(up)}) is up, but libibverbs finds no adapter; {install}, "
        "and give a container /dev/infiniband"
    )
