"""`distamp new`, `distamp doctor`, and distamp as an installed package."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from distamp import DistampError
from distamp.cli.new import new_project
from installing import SOURCES, train_in_a_new_project
from launching import fail, python, succeed


def test_new_overwrites_nothing(tmp_path):
    (tmp_path / "launch").mkdir()
    (tmp_path / "launch/mpi.sh").write_text("mine")
    with pytest.raises(DistampError, match=r"mpi\.sh exists already"):
        new_project(tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["mine"]


def test_the_doctor_names_each_problem_with_its_fix(tmp_path):
    (tmp_path / "keras-2.15.0.dist-info").mkdir()
    (tmp_path / "keras-2.15.0.dist-info/METADATA").write_text("Name: keras\nVersion: 2.15.0\n")
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho 'HYDRA build details:\n    Version:   4.0.2'\n")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA A100 (UUID: GPU-0)'\n")
    for program in ("mpirun", "nvidia-smi"):
        (tmp_path / program).chmod(0o755)
    doctor = python("-c", "import distamp.cli; distamp.cli.main()", "doctor")
    output = fail(doctor, PYTHONPATH=str(tmp_path), PATH=f"{tmp_path}:{os.environ['PATH']}", CUDA_VISIBLE_DEVICES="0")
    assert "keras is 2.15.0; run `pip install 'keras<" in output
    assert "mpirun is MPICH 4.0.2, but the library is " in output
    assert ("no NCCL to join GPUs with; run `distamp setup --cuda" in output) == ("not built in" in output)


@pytest.mark.parametrize("source", SOURCES)
def test_installed_outside_the_checkout(tmp_path, source):
    """Offline, so it borrows this environment's other packages and its MPI. tests/builds starts from nothing."""
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
    shutil.copy(f"{sysconfig.get_path('scripts')}/horovodrun", venv / "bin")
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    path = f"{venv}/bin:{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    target = SOURCES[source](tmp_path, *offline)
    succeed([venv / "bin/python", "-m", "pip", "install", "--ignore-installed", *offline, target], cwd=tmp_path)
    train_in_a_new_project(venv, tmp_path, PATH=path)
