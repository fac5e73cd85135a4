"""Installs into empty environments. Each test needs the package index, and builds Horovod."""

import os
import subprocess
import sys
import sysconfig

import pytest

import clusters
from installing import SOURCES, train_in_a_new_project
from launching import ROOT, TINY, succeed, summary_of

SLOW = {"timeout": 1800}


def install(folder, source, *packages):
    """Returns the environment's folder, and the variables that activate it."""
    venv = folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    others = [entry for entry in os.get_exec_path() if entry != sysconfig.get_path("scripts")]
    active = {"PATH": os.pathsep.join([f"{venv}/bin", *others]), "PIP_CONSTRAINT": str(ROOT / "requirements.lock")}
    succeed(["pip", "install", SOURCES[source](folder), *packages], cwd=folder, **SLOW, **active)
    return venv, active


@pytest.mark.parametrize(("source", "packages"), [("wheel", []), ("git", ["mpich"])], ids=["wheel", "git-mpich"])
def test_install_set_up_and_train_on_two_hosts(tmp_path, source, packages):
    """The first takes the MPI on PATH if there is one, such as Open MPI 4."""
    venv, active = install(tmp_path, source, *packages)
    assert "building Horovod" in succeed(["distamp", "setup"], cwd=tmp_path, **SLOW, **active)
    project = train_in_a_new_project(venv, tmp_path, **active)
    report = succeed(["horovodrun", "-np", "2", "distamp", "doctor"], cwd=project, **active)
    assert "no problems found" in report and ("MPICH" in report) == bool(packages)
    print(report)
    with clusters.two_hosts(tmp_path) as inside:
        succeed(inside(project, "launch/mpi.sh", "-H", "a:2,b:1", "-i", "eth0", *TINY, "run_dir=a 'b' $c"), **active)
    assert summary_of(project / "a 'b' $c")["world_size"] == 3


def test_the_cuda_build_imports_with_nccl(tmp_path):
    """It needs the CUDA 12 toolkit, on PATH or under CUDA_HOME, but no GPU."""
    _, active = install(tmp_path, "wheel")
    assert "NCCL" in succeed(["distamp", "setup", "--cuda"], cwd=tmp_path, **SLOW, **active)
    check = "import horovod.tensorflow as hvd; print('built', bool(hvd.nccl_built()), bool(hvd.cuda_built()))"
    assert "built True True" in succeed(["python", "-c", check], cwd=tmp_path, **active)
    assert "/nvidia/nccl/lib/libnccl.so" in succeed(["distamp", "doctor"], cwd=tmp_path, **active)
