"""What this machine has, found without TensorFlow. Run as a module, it prints a fitting rank count."""

import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path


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


def cpu_has_bf16() -> bool:
    """Whether the CPU multiplies bfloat16 natively. Emulated, it is slower than fp32."""
    return re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text()) is not None


if __name__ == "__main__":
    print(len(driver_gpus()) or 2)
