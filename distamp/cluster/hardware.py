"""What this machine has, found without TensorFlow. Run as a module, it prints a fitting rank count."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

PCI_DEVICES = Path("/sys/bus/pci/devices")


def driver_gpus() -> list[str]:
    """An identifier for each GPU that the NVIDIA driver offers this process, unique on its host."""
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    uuids = re.findall(r"^GPU \d+:.*?\(UUID: (\S+?)\)", listing, re.MULTILINE)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not uuids:
        return uuids
    by_index = {str(index): uuid for index, uuid in enumerate(uuids)}
    entries = (by_index.get(entry.strip(), entry.strip()) for entry in visible.split(","))
    # CUDA reads the list up to the first entry that is no GPU, such as "-1".
    return list(itertools.takewhile(lambda entry: entry.startswith(("GPU-", "MIG-")), entries))


def cores_near(gpu: str) -> set[int]:
    """The cores of the socket that this GPU hangs on. Empty if the driver or the kernel does not say."""
    query = ["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader", "-i", gpu]
    address = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip().lower()
    listing = PCI_DEVICES / address[-12:] / "local_cpulist"  # the driver gives the domain four more digits
    spans = re.findall(r"(\d+)(?:-(\d+))?", listing.read_text()) if listing.is_file() else []
    return {core for first, last in spans for core in range(int(first), int(last or first) + 1)}


def bind(local_rank: int, cores_of_local_ranks: Sequence[set[int]]) -> None:
    """Keeps a CPU rank on its own part of the cores, or with DISTAMP_BIND=1 a GPU's rank on the cores near that GPU.

    Unbound, the kernel often wakes two ranks that have just met in an exchange on the same core.
    """
    allowed, gpus, choice = cores_of_local_ranks[local_rank], driver_gpus(), os.environ.get("DISTAMP_BIND")
    share = len(allowed) // len(cores_of_local_ranks)
    if gpus and choice == "1":
        cores = cores_near(gpus[local_rank % len(gpus)]) & allowed
    elif not gpus and choice != "0" and all(cores == allowed for cores in cores_of_local_ranks):
        cores = set(sorted(allowed)[local_rank * share :][:share])
    else:
        return
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores or allowed)


def cpu_has_bf16() -> bool:
    """Whether the CPU multiplies bfloat16 natively. Emulated, it is slower than fp32."""
    return re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text()) is not None


if __name__ == "__main__":
    print(len(driver_gpus()) or 2)
