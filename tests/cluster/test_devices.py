"""A job whose GPUs, driver or launcher cannot be right ends at its start, with the cause and the fix."""

import ctypes
import os
import re

import pytest

from distamp import DistampError
from distamp.cluster import gpu_support, hardware, network
from distamp.cluster.devices import Hardware, check_hardware, notices_of
from launching import ROOT, TINY, TRAIN, fail, python, succeed
from pretend import fake_driver, with_gpus

QUICKLY = {"timeout": 90}
LISTED_GPUS = {"P100": (6, 0), "V100": (7, 0), "T4": (7, 5), "A100": (8, 0), "H100": (9, 0), "B200": (10, 0)}


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text("#!/bin/sh\n" + "".join(f"echo 'GPU {i}: NVIDIA A100 (UUID: GPU-{i}{i})'\n" for i in range(3)))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return fake_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver_here(driver, monkeypatch):
    """The faked libraries in this process, whose search path is fixed already."""
    library = ctypes.CDLL(f"{driver['LD_LIBRARY_PATH']}/fake.so")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    for name in (name for name in driver if name.startswith("FAKE")):
        monkeypatch.setenv(name, driver[name])


def test_tasks_that_did_not_find_each_other(tmp_path):
    output = fail(python(TRAIN, *TINY), cwd=tmp_path, SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="4", **QUICKLY)
    assert "has 4 tasks" in output and "srun --mpi=pmix" in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("cuda", "message"), [("12090", r"the driver lists 2 GPU.*distamp setup --cuda"), ("11080", r"CUDA 11\.8.*R525")]
)
def test_gpus_that_tensorflow_cannot_use(nvidia_smi, driver, cuda, message):
    assert re.search(message, fail(with_gpus(0), CUDA_VISIBLE_DEVICES="0,1", **driver | {"FAKE_CUDA": cuda}, **QUICKLY))


@pytest.mark.parametrize(("gpus", "message"), [(1, "has 2 ranks but only 1 GPU"), (2, "built without NCCL")])
def test_too_few_gpus_and_no_nccl(driver, gpus, message):
    output = fail(with_gpus(gpus, ranks=2), **driver, **QUICKLY)
    assert output.count(message) == 1
    assert all(f"pinned /physical_device:GPU:{index}" in output for index in range(gpus))


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("H100", {"FAKE_CUDA": "12040"}, r"driver is for CUDA 12\.4, but the H100 on \S+ needs 12\.5.*R555"),
        ("V100", {"FAKE_CUDNN": "92900"}, r"the V100 on \S+ is too old for cuDNN 9\.29.*'nvidia-cudnn-cu12<9\.11'"),
    ],
)
def test_a_driver_or_a_cudnn_that_does_not_fit_is_named_once(driver, name, setting, message):
    command = with_gpus(2, name=name, capability=LISTED_GPUS[name], has_nccl=True, ranks=2)
    output = fail(command, **driver | setting, **QUICKLY)
    assert len(re.findall(message, output)) == 1 and "Traceback" not in output


def test_a_long_compilation_is_announced_once(driver):
    output = succeed(with_gpus(2, name="B200", capability=(10, 0), has_nccl=True, ranks=2), **driver, **QUICKLY)
    assert output.count("no kernels for the B200, so the driver compiles them") == 1
    assert "NCCL uses" not in output  # on one host


def test_which_gpus_each_driver_and_cudnn_refuses(driver_here, monkeypatch):
    def refused(cuda, cudnn):
        monkeypatch.setenv("FAKE_CUDA", str(cuda))
        monkeypatch.setenv("FAKE_CUDNN", str(cudnn))
        for name, capability in {"M60": (5, 2), **LISTED_GPUS}.items():
            try:
                gpu_support.require_supported(name, capability)
            except DistampError:
                yield name

    major, minor = re.search(r"cudnn-cu12==(\d+)\.(\d+)", (ROOT / "requirements.lock").read_text()).groups()
    locked = int(major) * 10000 + int(minor) * 100
    assert list(refused(12050, locked)) == ["M60"]
    assert list(refused(12040, locked)) == ["M60", "H100", "B200"]
    assert list(refused(13000, 91100)) == ["M60", "P100", "V100"]
    assert [name for name in LISTED_GPUS if gpu_support.compiles_for_minutes(LISTED_GPUS[name])] == ["B200"]


def test_infiniband_that_nccl_cannot_load(driver_here, tmp_path, monkeypatch):
    def no_library(name):
        raise OSError(name)

    state = tmp_path / "mlx5_0/ports/1/state"
    state.parent.mkdir(parents=True)
    monkeypatch.setattr(network, "ADAPTERS", tmp_path)
    state.write_text("1: DOWN\n")
    assert network.infiniband_problem() is None
    state.write_text("4: ACTIVE\n")
    assert "(mlx5_0) is up, but libibverbs finds no adapter" in network.infiniband_problem()
    monkeypatch.setenv("FAKE_ADAPTERS", "1")
    assert network.infiniband_problem() is None
    monkeypatch.setattr(ctypes, "CDLL", no_library)
    assert "libibverbs is missing; install" in network.infiniband_problem()
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert network.infiniband_problem() is None


def test_each_rank_needs_a_gpu_of_its_own():
    own_gpu_each = [Hardware(host, gpu, 1, ["fp16"]) for host in "ab" for gpu in "01"]
    check_hardware(own_gpu_each, has_nccl=True)
    check_hardware(own_gpu_each[:1], has_nccl=False)
    with pytest.raises(DistampError, match="rank 4 on c has no GPU"):
        check_hardware([*own_gpu_each, Hardware("c", None, 0, [])], has_nccl=True)


def test_a_notice_names_its_hosts_unless_it_holds_for_all():
    ranks = [Hardware(host, "0", 1, [], notices=notices) for host, notices in [("a", "xy"), ("a", ""), ("b", "x")]]
    assert notices_of(ranks) == ["x", "on a: y"]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ["GPU-00", "GPU-11", "GPU-22"]),
        ("2,0", ["GPU-22", "GPU-00"]),
        ("", []),
        ("1,-1,2", ["GPU-11"]),
        ("MIG-a", ["MIG-a"]),
    ],
)
def test_the_drivers_gpus(nvidia_smi, monkeypatch, visible, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.driver_gpus() == expected


def test_a_bound_rank_takes_the_cores_of_its_gpu_or_its_own_part(tmp_path, monkeypatch):
    (tmp_path / "0000:af:00.0").mkdir()
    (tmp_path / "0000:af:00.0/local_cpulist").write_text("8-11,24\n")
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$4" = GPU-1 ] && echo 00000000:AF:00.0\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(hardware, "PCI_DEVICES", tmp_path)
    bound, everything = {}, set(range(12))
    monkeypatch.setattr(os, "sched_setaffinity", bound.__setitem__)

    def cores_of(local_rank, gpus=(), choice="", allowed=(everything,) * 2):
        bound.clear()
        monkeypatch.setattr(hardware, "driver_gpus", lambda: gpus)
        monkeypatch.setenv("DISTAMP_BIND", choice)
        hardware.bind(local_rank, allowed)
        return bound.get(os.getpid(), allowed[local_rank])

    gpus = ["GPU-0", "GPU-1"]
    assert cores_of(1, gpus, "1") == {8, 9, 10, 11}
    assert cores_of(0, gpus, "1") == cores_of(1, gpus) == cores_of(1, choice="0") == everything
    assert cores_of(1) == set(range(6, 12))
    assert cores_of(1, allowed=[{0, 1}, {2, 3}]) == {2, 3}  # as a scheduler has bound them
    assert cores_of(2, allowed=[{0, 1}] * 3) == {0, 1}
