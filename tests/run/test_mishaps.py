"""Real kills, signals, freezes and changes of workers."""

import itertools
import json
import os
import signal
import time

import h5py
import numpy as np
import pytest

from launching import (
    TINY,
    TRAIN,
    announced,
    fail,
    history_of,
    is_gone,
    metrics_of,
    python,
    started,
    succeed,
    summary_of,
    wait_for,
    weights_of,
)
from mishaps import RECIPE, hook, hooks

LINEAR = (*TINY, "model={name: mlp, hidden: []}", "run_dir=run")
ENDLESS = (*LINEAR, "train.duration=100000 epochs", "eval.every=1000 epochs", "log.every=1000 epochs")
# No batch norm or dropout, which work on each micro-batch, so that any rank count gives one answer.
PORTABLE = (
    "data={name: synthetic, size: 8, examples: 100, test_examples: 20, augment: [flip, crop]}",
    "model={name: mlp, hidden: [8]}",
    "batch={global: 12, per_rank: 4}",
    "precision.mode=fp32",
    "log.every=5 steps",
    "eval.every=20 steps",
)


def assert_same_to_rounding(run_dir, other):
    for name in weights_of(run_dir):
        with h5py.File(run_dir / "model.weights.h5") as a, h5py.File(other / "model.weights.h5") as b:
            np.testing.assert_allclose(a[name][()], b[name][()], atol=1e-4)


@pytest.mark.slow
def test_killed_three_times_it_ends_with_the_bits_of_an_unbroken_run(tmp_path):
    succeed(python(TRAIN, *RECIPE, "run_dir=unbroken", hooks(hook("Tally")), ranks=3), cwd=tmp_path)
    before_any_save, in_a_save = hook("Signal", step=4, rank=1, kind="SIGKILL"), hook("KillInSave", step=14)
    for mishap in (before_any_save, in_a_save):
        fail(python(TRAIN, *RECIPE, "run_dir=run", hooks(hook("Tally"), mishap), ranks=3), cwd=tmp_path)
    output = fail(
        python(TRAIN, *RECIPE, "run_dir=run", hooks(hook("Tally"), hook("FillDisk", step=22)), ranks=3), cwd=tmp_path
    )
    assert "resuming       after step 10" in output and "error: cannot write" in output and "Traceback" not in output
    output = fail(
        python(TRAIN, "run/config.yaml", hooks(hook("Tally"), hook("FillDiskAtTheEnd")), ranks=3), cwd=tmp_path
    )
    assert "resuming       after step 20" in output and "damaged" not in output
    assert "error: cannot write run/model.weights.h5" in output and "Segmentation" not in output
    succeed(python(TRAIN, "run/config.yaml", hooks(hook("Tally"))), cwd=tmp_path)
    assert weights_of(tmp_path / "run") == weights_of(tmp_path / "unbroken")
    assert history_of(tmp_path / "run") == history_of(tmp_path / "unbroken")


def test_on_another_rank_count_the_stream_and_the_schedule_go_on(tmp_path):
    schedule = (
        "schedule={name: polynomial, power: 1, warmup: 0}",
        "optimizer={lr: 0.05, scaling: none}",
        "train.duration=5 epochs",
        "log.every=1 steps",
    )
    succeed(python(TRAIN, *LINEAR, *schedule, hooks(hook("Signal", step=2)), ranks=3), cwd=tmp_path)
    succeed(python(TRAIN, *LINEAR, *schedule, ranks=2), cwd=tmp_path)
    lines = [line for line in metrics_of(tmp_path / "run") if "lr" in line]
    consumed = [round(line["epoch"] * 96) for line in lines]
    first = consumed.index(next(b for a, b in itertools.pairwise(consumed) if b - a == 16))
    assert consumed == [*range(24, 24 * first + 1, 24), *range(24 * first + 16, 480 + 16, 16)]
    assert [line["lr"] for line in lines] == pytest.approx([0.05 * (1 - done / 480) for done in [0, *consumed[:-1]]])
    assert [line["step"] for line in lines] == list(range(1, summary_of(tmp_path / "run")["steps"] + 1))


@pytest.mark.parametrize(
    ("launcher", "kind"), [("--mpi", "SIGTERM"), ("--mpi", "SIGUSR1"), ("--gloo", "SIGINT"), ("--mpi", "SIGKILL")]
)
def test_a_signal_to_horovodrun_saves_and_leaves_no_rank(tmp_path, launcher, kind):
    with started(python(TRAIN, *ENDLESS, hooks(hook("Announce")), ranks=2, launcher=[launcher]), cwd=tmp_path) as job:
        pids = [wait_for(lambda rank=rank: announced(tmp_path, rank), job)["pid"] for rank in range(2)]
        try:
            if kind == "SIGUSR1":
                assert f"in use by process {pids[0]}" in fail(python(TRAIN, *ENDLESS), cwd=tmp_path)
            job.send_signal(signal.Signals[kind])
            output, _ = job.communicate(timeout=60)
            deadline = time.monotonic() + 30
            while not all(map(is_gone, pids)) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert all(map(is_gone, pids))
        finally:
            for pid in pids:
                if not is_gone(pid):
                    os.kill(pid, signal.SIGKILL)
    if kind != "SIGKILL":
        assert (tmp_path / "run/stopped.json").exists(), output
        assert json.loads((tmp_path / "run/stopped.json").read_text())["step"] == announced(tmp_path, 1)["step"]


@pytest.mark.parametrize(
    ("launcher", "mishap", "message"),
    [
        ("--mpi", hook("Signal", step=3, rank=0, kind="SIGSTOP"), "rank 0 on {} is frozen"),
        ("--gloo", hook("Signal", step=3, rank=1, kind="SIGSTOP"), "rank 1 on {} is frozen"),
        ("--mpi", hook("Stick", step=3, rank=0), "rank 0 on {} is stuck"),
    ],
)
def test_a_frozen_or_stuck_rank_ends_the_job(tmp_path, launcher, mishap, message):
    command = python(TRAIN, *ENDLESS, "cluster.timeout=4 seconds", hooks(mishap), ranks=2, launcher=[launcher])
    output = fail(command, cwd=tmp_path, timeout=90)
    assert message.format(os.uname().nodename) in output and "train.py" in output
    assert ("in strike" in output) == ("stuck" in message)  # the culprit's own stack


def test_a_slow_compile_evaluation_or_save_is_no_hang(tmp_path):
    slow = (
        "model={name: 'mishaps:SlowToCompile', seconds: 6}",
        "data.test_examples=100",
        hooks(hook("SlowSave", seconds=6)),
    )
    succeed(python(TRAIN, *TINY, *slow, "train.duration=1 epochs", "cluster.timeout=3 seconds", ranks=2), cwd=tmp_path)


@pytest.mark.slow
def test_an_elastic_job_outlives_rank_0_and_takes_in_a_new_worker(tmp_path):
    recipe = (*PORTABLE, "train.duration=40 epochs")
    succeed(python(TRAIN, *recipe, "run_dir=unbroken"), cwd=tmp_path)
    # Names for this machine, since Horovod bars the whole host of a worker that fails.
    hosts, discover = tmp_path / "hosts", tmp_path / "discover"
    hosts.write_text("127.0.0.1:1\nlocalhost:1\n127.1:1\n")
    discover.write_text("#!/bin/sh\ncat hosts\n")
    discover.chmod(0o755)
    elastic = [
        "--gloo-timeout-seconds",
        "20",
        "--min-np",
        "2",
        "--max-np",
        "3",
        "--host-discovery-script",
        str(discover),
    ]
    command = python(
        TRAIN, *recipe, "run_dir=run", hooks(hook("Announce"), hook("WaitUnlessHurried")), ranks=3, launcher=elastic
    )
    with (tmp_path / "log").open("w") as log, started(command, cwd=tmp_path, output=log) as job:
        try:
            wait_for(lambda: announced(tmp_path, 0).get("step", 0) >= 7, job)
            os.kill(announced(tmp_path, 0)["pid"], signal.SIGKILL)
            wait_for(lambda: announced(tmp_path, 0)["size"] == 2, job)
            hosts.write_text(hosts.read_text() + "127.0.1:1\n")
            wait_for(lambda: announced(tmp_path, 0)["size"] == 3, job)
            (tmp_path / "hurry").touch()
            assert job.wait(timeout=120) == 0
        finally:
            print((tmp_path / "log").read_text())
    assert summary_of(tmp_path / "run")["world_size"] == 3
    assert_same_to_rounding(tmp_path / "run", tmp_path / "unbroken")
    steps = [[(line["step"], "eval" in line) for line in metrics_of(tmp_path / name)] for name in ("run", "unbroken")]
    assert steps[0] == steps[1]
