"""The launch scripts on one machine, `distamp new`, `distamp doctor`, and distamp as an installed package."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from distamp import DistampError
from distamp.cli.new import new_project
from distamp.cluster import hardware
from installing import SOURCES, train_in_a_new_project
from launching import ROOT, fail, python, succeed
from projects import AWKWARD, echoing_project, take_echoes


def test_the_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("launch/*"), *ROOT.glob("tests/support/*.sh"), ROOT / ".ci/run"]
    assert succeed(["shellcheck", *scripts]) == ""


@pytest.mark.parametrize(("options", "ranks"), [((), 2), (("-n", "3"), 3)])
def test_local_sh_passes_arguments_unchanged(tmp_path, options, ranks):
    project = echoing_project(tmp_path)
    succeed([project / "launch/local.sh", *options, *AWKWARD], cwd=tmp_path)
    assert [echo["arguments"] for echo in take_echoes(tmp_path)] == [AWKWARD] * ranks


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("local.sh -n two", "-n should be a whole number"),
        ("mpi.sh", "name the hosts"),
        ("mpi.sh -H", "-H needs a value"),
        ("mpi.sh -f gone", "cannot read the hostfile"),
        ("mpi.sh -H localhost:x", "'localhost:x' should be a host with its slots"),
        ("mpi.sh -H localhost:2 -n 3", "more than the hosts' 2 slots"),
        ("slurm.sbatch", "submit this file with sbatch"),
    ],
)
def test_a_wrong_call_of_a_script_is_explained(command, message):
    assert message in fail(f"launch/{command}".split())


def test_a_bound_rank_takes_the_cores_of_its_gpu_or_its_own_part(tmp_path, monkeypatch):
    (tmp_path / "0000:af:00.0").mkdir()
    (tmp_path / "0000:af:00.0/local_cpulist").write_text("8-11,24\n")
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$4" = GPU-1 ] && echo 00000000:AF:00.0\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(hardware, "PCI_DEVICES", tmp_path)
    bound, everything = {}, set(range(12))
    monkeypatch.setattr(os, "sched_setaffinity", bound.__setitem__)

    def cores_of(local_rank, gpus=(), wish="", allowed=(everything,) * 2):
        bound.clear()
        monkeypatch.setattr(hardware, "driver_gpus", lambda: gpus)
        monkeypatch.setenv("DISTAMP_BIND", wish)
        hardware.bind(local_rank, allowed)
        return bound.get(os.getpid(), allowed[local_rank])

    gpus = ["GPU-0", "GPU-1"]
    assert cores_of(1, gpus, "1") == {8, 9, 10, 11}
    assert cores_of(0, gpus, "1") == cores_of(1, gpus) == cores_of(1, wish="0") == everything
    assert cores_of(1) == set(range(6, 12))
    assert cores_of(1, allowed=[{0, 1}, {2, 3}]) == {2, 3}  # as a scheduler has bound them
    assert cores_of(2, allowed=[{0, 1}] * 3) == {0, 1}


def test_new_overwrites_nothing(tmp_path):
    (tmp_path / "launch").mkdir()
    (tmp_path / "launch/mpi.sh").write_text("mine")
    with pytest.raises(DistampError, match=r"mpi\.sh exists already"):
        new_project(tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["mine"]


def test_the_doctor_names_each_problem_with_its_mend(tmp_path):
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
