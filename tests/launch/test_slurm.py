"""launch/slurm.sbatch on a real Slurm of two nodes."""

import re

import pytest

import clusters
from launching import TINY, announced, fail, history_of, python, run, started, succeed, summary_of, wait_for, weights_of
from mishaps import hook, hooks
from projects import AWKWARD, echoing_project, project_in, take_echoes

pytestmark = pytest.mark.xdist_group("slurm")
SBATCH = ("sbatch", "--wait", "--parsable")
SCRIPT = "launch/slurm.sbatch"


@pytest.fixture(scope="module")
def inside(tmp_path_factory):
    with clusters.slurm(tmp_path_factory.mktemp("slurm")) as command:
        yield command


def test_a_warned_job_requeues_itself_and_ends_as_an_unbroken_one(inside, tmp_path):
    project = project_in(tmp_path)
    recipe = (*TINY, "model={widths: [4], dropout: 0.1}", "train.duration=20 epochs", "eval.every=10 epochs")
    slowly = hooks(hook("Announce"), hook("WaitUnlessHurried"))
    with started(inside(project, *SBATCH, "-N2", "--gpus-per-node=1", SCRIPT, *recipe, slowly)) as sbatch:
        wait_for(lambda: announced(project, 1).get("step", 0) >= 3, sbatch)
        (log,) = project.glob("slurm-*.out")
        job = log.stem.removeprefix("slurm-")
        succeed(inside(project, "scancel", "--batch", "--signal=USR1", job))  # as --signal=B:USR1 does
        wait_for(lambda: "requeueing" in log.read_text(), sbatch)
        (project / "hurry").touch()
        assert sbatch.wait(timeout=180) == 0, log.read_text()
    assert re.search("stopped by SIGUSR1.*requeueing.*resuming.*finished", log.read_text(), re.DOTALL)
    assert log.read_text().count("requeueing") == 1 and not list(project.glob(".stopped*"))

    (project / "mine.yaml").write_text("base: configs/quickstart.yaml\nrun_dir: unbroken")
    succeed(inside(project, *SBATCH, "-N2", "--gpus-per-node=1", SCRIPT, "mine.yaml", *recipe))
    run_dir = project / f"runs/job-{job}"
    assert summary_of(run_dir)["world_size"] == 2
    assert weights_of(run_dir) == weights_of(project / "unbroken")
    assert history_of(run_dir) == history_of(project / "unbroken")


def test_a_failing_job_is_not_requeued(inside, tmp_path):
    project = project_in(tmp_path)
    job = fail(inside(project, *SBATCH, SCRIPT, "optimizer.lrr=1")).strip()
    assert (project / f"slurm-{job}.out").read_text().count("did you mean lr?") == 1
    state = succeed(inside(project, "scontrol", "show", "job", job))
    assert "JobState=FAILED" in state and "Restarts=0" in state


def test_srun_without_pmix_is_refused(inside, tmp_path):
    project = project_in(tmp_path)
    output = fail(inside(project, "srun", "-N2", "--mpi=none", *python("train.py", *TINY)))
    assert "has 2 tasks" in output and "srun --mpi=pmix" in output
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    ("options", "tasks", "cores"),
    [
        ((), 4, 8),
        (("-N2", "--gpus-per-node=2"), 4, 16),
        (("--gpus-per-node=0", "--ntasks-per-node=3", "-c2"), 3, 2),
    ],
)
def test_tasks_follow_the_gpus_and_get_the_arguments_unchanged(inside, tmp_path, options, tasks, cores):
    project = echoing_project(tmp_path)
    status, job = run(inside(project, *SBATCH, *options, SCRIPT, *AWKWARD))
    assert status == 0, (project / f"slurm-{job.strip()}.out").read_text()
    echoes = take_echoes(project)
    assert [echo["arguments"] for echo in echoes] == [AWKWARD] * tasks
    assert {echo["environment"]["SLURM_CPUS_PER_TASK"] for echo in echoes} == {str(cores)}


@pytest.mark.parametrize(
    ("image", "program", "expected"),
    [
        ("my image.sif", "apptainer", "exec|--nv|--bind|{0}|--pwd|{0}|my image.sif|"),
        ("lab#distamp", "srun", "--container-image=lab#distamp|--container-workdir={0}|--container-mounts={0}:{0}|"),
    ],
)
def test_the_command_that_a_container_runtime_gets(inside, tmp_path, image, program, expected):
    """With a stand-in, since Slurm here has neither runtime."""
    project = echoing_project(tmp_path)
    (tmp_path / program).write_text("#!/bin/sh\nprintf '%s|' \"$@\" >called\n")
    (tmp_path / program).chmod(0o755)
    with (project / "launch/environment.sh").open("a") as environment:
        environment.write(f"PATH={tmp_path}:$PATH\n")
    succeed(inside(project, *SBATCH, "--gpus-per-node=1", SCRIPT, "a b"), DISTAMP_CONTAINER=image)
    assert (project / "called").read_text().endswith(expected.format(project) + "python|train.py|a b|")
