"""SaveAndResume in whole programs that are killed, stuck or requeued."""

import os
import shutil
import time

import numpy as np
import pytest

import clusters
from launching import ROOT, fail, python, started, succeed, wait_for
from projects import project_in

PROGRAM = ROOT / "tests/support/fit_program.py"
pytestmark = pytest.mark.slow


def test_killed_and_stuck_it_goes_on_with_other_rank_counts(tmp_path):
    succeed(python(PROGRAM), cwd=tmp_path, DISTAMP_RUN_DIR="unbroken")
    place = {"cwd": tmp_path, "DISTAMP_RUN_DIR": "run"}
    fail(python(PROGRAM, "kill", 8, ranks=3), **place)
    output = fail(python(PROGRAM, "stick", 14, ranks=2), **place)
    assert "resuming after update 6" in output and f"rank 1 on {os.uname().nodename} is stuck" in output
    assert "resuming after update 12" in succeed(python(PROGRAM), **place)
    np.testing.assert_allclose(*(np.load(tmp_path / name / "final.npy") for name in ("run", "unbroken")), atol=1e-5)


def test_warned_by_slurm_it_saves_and_is_requeued(tmp_path):
    project = project_in(tmp_path)
    shutil.copy(PROGRAM, project / "train.py")
    submit = ("sbatch", "--wait", "-N2", "--gpus-per-node=1", "launch/slurm.sbatch", "wait", 7)
    with clusters.slurm(tmp_path) as inside, started(inside(project, *submit)) as sbatch:
        wait_for((project / "waiting").exists, sbatch)
        (log,) = project.glob("slurm-*.out")
        succeed(inside(project, "scancel", "--batch", "--signal=USR1", log.stem.removeprefix("slurm-")))
        time.sleep(3)  # for the signal to reach the ranks
        (project / "hurry").touch()
        assert sbatch.wait(timeout=240) == 0, log.read_text()
    output = log.read_text()
    assert "stopped by SIGUSR1 at update 8" in output and output.count("requeueing") == 1
    assert "resuming after update 8" in output and list(project.glob("runs/job-*/final.npy"))
