"""A job that cannot be right ends at once, on all ranks, with its cause."""

import os
import textwrap

import pytest

from distamp import DistampError
from distamp.cluster.devices import Seat, check_seats
from distamp.cluster.hardware import driver_gpus
from launching import ROOT, TINY, TRAIN, fail, python, succeed

PRETEND = ROOT / "tests/support/pretend.py"
QUICKLY = {"timeout": 90}


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text("#!/bin/sh\n" + "".join(f"echo 'GPU {i}: NVIDIA A100 (UUID: GPU-{i}{i})'\n" for i in range(3)))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize("argument", ["optimizer.lrr=1", "data={name: npz, path: gone.npz}", "--dry-run=1"])
def test_a_config_error_is_one_line_and_loads_no_tensorflow(argument):
    lines = fail(python("-X", "importtime", TRAIN, argument)).splitlines()
    (message,) = [line for line in lines if not line.startswith("import time:")]
    assert message.startswith("error: ")
    assert any("pydantic" in line for line in lines) and not any("tensorflow" in line for line in lines)


def test_a_config_error_is_reported_by_one_rank():
    output = fail(python(TRAIN, "optimizer.lrr=1", ranks=3), **QUICKLY)
    assert output.count("did you mean lr?") == 1 and "Traceback" not in output


@pytest.mark.parametrize(("launcher", "rank"), [("--mpi", 1), ("--gloo", 0)])
def test_an_exception_on_one_rank(tmp_path, launcher, rank):
    hooks = f"hooks=[{{name: 'user_code:Raise', rank: {rank}}}]"
    output = fail(python(TRAIN, *TINY, hooks, ranks=2, launcher=[launcher]), cwd=tmp_path, **QUICKLY)
    assert f"rank {rank} on " in output and output.count("OSError: the disk is on fire") == 1


@pytest.mark.parametrize(("fails_at", "hooks"), [("null", "[{name: 'user_code:Raise'}]"), (12, "[]")])
def test_a_lone_process_exits_after_an_error_though_it_was_reading_ahead(tmp_path, fails_at, hooks):
    data = f"data={{name: 'user_code:FailingData', fails_at: {fails_at}}}"
    output = fail(python(TRAIN, data, f"hooks={hooks}", "model={name: mlp, hidden: []}"), cwd=tmp_path, **QUICKLY)
    assert output.endswith("OSError: the disk is on fire\n")


def test_tasks_that_did_not_find_each_other(tmp_path):
    output = fail(python(TRAIN, *TINY), cwd=tmp_path, SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="4", **QUICKLY)
    assert "has 4 tasks" in output and "srun --mpi=pmix" in output
    assert not (tmp_path / "runs").exists()


def test_gpus_that_tensorflow_cannot_use(tmp_path, nvidia_smi):
    output = fail(python(PRETEND, 0, *TINY), cwd=tmp_path, CUDA_VISIBLE_DEVICES="0,1", **QUICKLY)
    assert "the driver lists 2 GPU(s)" in output and "distamp setup --cuda" in output


@pytest.mark.parametrize(("gpus", "message"), [(1, "has 2 ranks but only 1 GPU"), (2, "built without NCCL")])
def test_too_few_gpus_and_no_nccl(tmp_path, gpus, message):
    output = fail(python(PRETEND, gpus, *TINY, ranks=2), cwd=tmp_path, **QUICKLY)
    assert output.count(message) == 1
    assert all(f"pinned /physical_device:GPU:{index}" in output for index in range(gpus))


def test_seats():
    own_gpu_each = [Seat(host, gpu, 1, ["fp16"]) for host in "ab" for gpu in "01"]
    check_seats(own_gpu_each, has_nccl=True)
    check_seats(own_gpu_each[:1], has_nccl=False)
    with pytest.raises(DistampError, match="rank 4 on c has no GPU"):
        check_seats([*own_gpu_each, Seat("c", None, 0, [])], has_nccl=True)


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
    assert driver_gpus() == expected


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("model.fit(x[: 4 + 4 * rank], x[: 4 + 4 * rank], batch_size=2, epochs=2)", "the same number of batches"),
        ("rank == 1 or model.fit(x, x)", "another rank has exited"),
    ],
)
def test_ranks_that_take_different_steps_under_fit(ending, message):
    script = """
        import distamp
        rank = distamp.init().rank
        import keras, numpy
        x = numpy.ones((8, 1))
        model = keras.Sequential([keras.layers.Dense(1)])
        distamp.compile(model, "sgd", loss="mse")
    """
    assert message in fail(python("-c", textwrap.dedent(script) + ending, ranks=2), **QUICKLY)


def test_a_dry_run_needs_no_cluster(tmp_path):
    output = succeed(python("-X", "importtime", TRAIN, "--dry-run", "seed=1", "--ranks", 512), cwd=tmp_path)
    assert "16384 = 32 per rank x 512 ranks" in output and "warm-up is too short" in output
    assert "tensorflow" not in output and not list(tmp_path.iterdir())
