"""Whether the packages and MPIs of this environment fit together, found without joining a job."""

import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from distamp.cli import toolchain
from distamp.cluster.hardware import driver_gpus
from distamp.internals import versions

_SHOWN = ("distamp", "tensorflow", "keras", "numpy", "horovod", "mpi4py")
# As in a run, Horovod's MPI is loaded first. That is how mpi4py finds one that is off the loader's path.
_ASK_MPI4PY = (
    "import ctypes, sys; ctypes.CDLL(sys.argv[1] or None); import mpi4py; mpi4py.rc.initialize = False; "
    "from mpi4py import MPI; print(MPI.Get_library_version(), open('/proc/self/maps').read())"
)


class Installation:
    """`facts` are for people to read, and each of the `problems` comes with its fix."""

    def __init__(self) -> None:
        self.facts: dict[str, str] = {"python": sys.version.split()[0]}
        self.facts |= {name: versions.installed(name) or "missing" for name in _SHOWN}
        self.problems = [*versions.package_problems(), *versions.horovod_problems()]
        if versions.installed("horovod"):
            self._check_libraries()

    def _check_libraries(self) -> None:
        extension = next((f.locate() for f in metadata.files("horovod") or [] if f.match("tensorflow/mpi_lib*.so")), "")
        linked = _output("ldd", str(extension))
        of_horovod, nccl = _library("libmpi", linked), _library("libnccl", linked)
        answer = _output(sys.executable, "-c", _ASK_MPI4PY, str(of_horovod or ""))
        of_mpi4py = _library("libmpi", answer.replace(f" {of_horovod}", "")) or _library("libmpi", answer)
        mpirun = shutil.which("mpirun") or shutil.which("mpirun", path=toolchain.search_path())
        library_release, launcher_release = _release(answer), _release(_output(mpirun, "--version") if mpirun else "")
        self.facts |= {
            "Horovod's MPI": str(of_horovod or "not found"),
            "mpi4py's MPI": f"{of_mpi4py}, {library_release}" if of_mpi4py else "not found",
            "mpirun": f"{mpirun}, {launcher_release}" if mpirun else "not found",
            "NCCL": str(nccl or ("not found" if "libnccl" in linked else "not built in")),
        }

        load_it = "load the MPI module that `distamp setup` ran with, or run that again"
        if not (of_horovod and of_mpi4py):
            self.problems.append(f"{'mpi4py' if of_horovod else 'Horovod'} finds no MPI library; {load_it}")
        elif of_horovod != of_mpi4py:
            self.problems.append(f"Horovod and mpi4py load different MPIs; set MPI4PY_LIBMPI={of_horovod}")
        elif mpirun and launcher_release != library_release:
            self.problems.append(f"mpirun is {launcher_release}, but the library is {library_release}; {load_it}")
        if not nccl and ("libnccl" in linked or driver_gpus()):
            self.problems.append("Horovod has no NCCL to join GPUs with; run `distamp setup --cuda --rebuild`")
        mpi = toolchain.find_mpi()  # None on a compute node that has no compiler to tell by
        if mpi and not versions.horovod_problems():
            label = versions.build_label(str(mpi.parent.resolve()), cuda=versions.is_cuda_build())
            if not versions.installed("horovod").endswith(label):
                self.problems.append(f"Horovod was not built with the MPI in {mpi.parent}; run `distamp setup`")


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout


def _library(name: str, listing: str) -> Path | None:
    """Its real path, from the output of ldd or a process's memory map."""
    found = re.search(rf" (/.*/{name}(ch)?\.so[.\d]*)", listing)
    return Path(found[1]).resolve() if found else None


def _release(banner: str) -> str:
    found = re.search(r"(Open MPI|MPICH|HYDRA)\D{1,80}(\d+\.\d+\.\d+)", banner)
    return f"{found[1].replace('HYDRA', 'MPICH')} {found[2]}" if found else "an unknown MPI"
