"""Throw-away clusters in namespaces of their own, which reach nothing outside."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from distamp.cluster import loopback
from launching import started, wait_for

HERE = Path(__file__).parent
UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
SLURM_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip")


def require(programs, packages):
    """Skips the test if this machine cannot run it, unless .ci/run has forbidden that."""
    has_programs = all(map(shutil.which, programs))
    if os.geteuid() or not has_programs or subprocess.run([*UNSHARE, "true"], check=False).returncode:
        give_up = pytest.fail if os.environ.get("NO_SKIPS") else pytest.skip
        give_up(f"needs root with namespaces, and Debian's {packages}")


@contextlib.contextmanager
def _cluster(script, folder, *settings):
    command = [*UNSHARE, "bash", HERE / script, folder]
    with (folder / "log").open("w") as log, started(command, output=log) as process:
        wait_for((folder / "ready").exists, process, seconds=40)
        (first,) = psutil.Process(process.pid).children()
        yield lambda cwd, *command: [
            *("nsenter", f"--target={first.pid}", "--net", "--uts", "--mount", "--pid", f"--wdns={cwd}"),
            # An earlier test may have joined a job of one in this process, and so have set these.
            *("env", *(f"--unset={name}" for name in loopback.SETTINGS), *settings, *map(str, command)),
        ]


def slurm(folder):
    """Yields a function from a working directory and a command to the command that runs it in the cluster."""
    require(SLURM_PROGRAMS, "slurmctld slurmd slurm-client munge libpmix-dev iproute2")
    return _cluster("slurm.sh", folder, f"SLURM_CONF={folder}/slurm.conf")


def two_hosts(folder):
    """Likewise, on host a."""
    require(("sshd", "ssh", "ip"), "openssh-server iproute2")
    return _cluster("two_hosts.sh", folder)


def is_local(socket):
    """Whether a line of `ss` is that of a socket on loopback."""
    return socket.split()[4].startswith(("127.", "[::1]"))
