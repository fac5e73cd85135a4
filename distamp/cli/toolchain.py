"""Finds the compilers and the MPI that Horovod is built with, or says what is missing."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from distamp.errors import DistampError

CUDA_MAJOR = 12  # what TensorFlow's wheels are built on


def search_path() -> str:
    """PATH as it is once this environment is activated."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def require_compilers() -> None:
    missing = [tool for tool in (os.environ.get("CXX", "g++"), "make") if not shutil.which(tool.split()[0])]
    if missing:
        raise DistampError(
            f"building Horovod needs {' and '.join(missing)} on PATH; "
            "load your site's compiler module, or install Debian's build-essential"
        )


def find_mpi() -> Path | None:
    """The C++ wrapper of the first MPI on PATH, if that MPI can both compile and launch."""
    compiler = shutil.which("mpicxx", path=search_path())
    if not compiler or not shutil.which("mpirun", path=search_path()):
        return None
    # Distributions ship the wrapper with the launcher, but the headers in another package.
    probe = subprocess.run(
        [compiler, "-E", "-x", "c++", "-"], input=b"#include <mpi.h>\n", capture_output=True, check=False
    )
    return Path(compiler) if probe.returncode == 0 else None


def find_cuda() -> Path:
    """The root of a CUDA toolkit that fits TensorFlow. No wheel holds nvcc for CUDA 12."""
    homes = [os.environ.get(name) for name in ("HOROVOD_CUDA_HOME", "CUDA_HOME")]
    candidates = [
        *(f"{home}/bin/nvcc" for home in homes if home),
        "nvcc",
        f"/usr/local/cuda-{CUDA_MAJOR}/bin/nvcc",
        "/usr/local/cuda/bin/nvcc",
    ]
    unfit = {}
    for nvcc in filter(None, map(shutil.which, candidates)):
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
        release = re.search(r"release (\d+)\.\d+", banner)
        if release and int(release[1]) == CUDA_MAJOR:
            return Path(nvcc).resolve().parents[1]
        unfit[nvcc] = release[0] if release else "broken"
    found = ", ".join(f"{nvcc} is {release}" for nvcc, release in unfit.items()) or "there is no nvcc"
    raise DistampError(
        f"building Horovod with NCCL needs the CUDA {CUDA_MAJOR} toolkit, but {found}; load your site's "
        f"CUDA {CUDA_MAJOR} module or set CUDA_HOME, or set CUDA_VISIBLE_DEVICES=-1 to do without GPUs"
    )
