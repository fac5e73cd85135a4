"""Keeps a job on one machine off the network. `python -m distamp.cluster.loopback mpirun ...` launches one."""

import os
import subprocess
import sys
from importlib import metadata

import psutil

from distamp.errors import DistampError
from distamp.internals import versions

# Ranks on one machine talk through shared memory, so these replace what a site has set for its network.
SETTINGS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",  # Open MPI 5 still takes this name for `sm`
    "OMPI_MCA_ess_singleton_isolated": "1",  # Open MPI 4 would start a daemon for a lone process
    "UCX_TLS": "self,sm",  # MPICH has either UCX or libfabric
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_LIBRARY = "libhorovod_loopback.so"


def launch(mpirun: str, *arguments: str) -> None:
    """Becomes mpirun, under the library from Horovod's build that turns "every interface" into loopback."""
    if problems := versions.horovod_problems():
        raise DistampError(problems[0])
    environment = psutil.Process().environ()  # as it was before importing distamp added to it
    search, preload = environment.get("LD_LIBRARY_PATH", ""), environment.get("LD_PRELOAD", "")
    # The library goes by its name, since LD_PRELOAD cannot hold a path with a space.
    folder = metadata.distribution("horovod").locate_file("horovod/loopback")
    environment |= {
        **SETTINGS,
        "LD_LIBRARY_PATH": f"{folder}:{search}" if search else str(folder),
        "LD_PRELOAD": f"{_LIBRARY} {preload}",
    }
    # The ranks do not inherit it, so the user's own sockets stay as they are.
    banner = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False).stdout
    if "HYDRA" in banner or "Intel" in banner:
        options = ["-localhost", "127.0.0.1", "-genv", "LD_PRELOAD", preload]
    else:
        options = ["-x", f"LD_PRELOAD={preload}"]
    os.execvpe(mpirun, [mpirun, *options, *arguments], environment)


if __name__ == "__main__":
    try:
        launch(*sys.argv[1:])
    except DistampError as error:
        sys.exit(f"error: {error}")
