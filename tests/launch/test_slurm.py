"""launch/slurm.sbatch on a real Slurm of two nodes."""

import json
import re
import time
from pathlib import Path

import pytest

import clusters
from launching import TINY, announced, fail, history_of, python, succeed, summary_of, weights_of
from mishaps import hook, hooks
from projects import AWKWARD, LISTENING, echoing_project, project_in, take_echoes

pytestmark = pytest.mark.xdist_group("slurm")
SBATCH = ("sbatch", "--parsable")
SCRIPT = "launch/slurm.sbatch"
RECIPE = (*TINY, "model={widths: [4], dropout: 0.1}", "train.duration=20 epochs", "eval.every=10 epochs")
SLOWLY = hooks(hook("Announce"), hook("WaitUnlessHurried"))
# A train.py that follows the script's protocol, and takes seconds to save. It finishes when it is started again.
PATIENT = """
import os, pathlib, signal, sys, time
def save(number, frame):
    time.sleep(3)
    pathlib.Path(os.environ["DISTAMP_STOP_FILE"]).write_text(signal.Signals(number).name)
    (run_dir / f"saved-{os.uname().nodename}").touch()
    sys.exit()
signal.signal(signal.SIGUSR1, save)
signal.signal(signal.SIGTERM, save)
run_dir = pathlib.Path(os.environ["DISTAMP_RUN_DIR"])
run_dir.mkdir(parents=True, exist_ok=True)
(run_dir / f"started-{os.uname().nodename}").touch()
while not (os.path.exists("hurry") or "SLURM_RESTART_COUNT" in os.environ):
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def inside(tmp_path_factory):
    with clusters.slurm(tmp_path_factory.mktemp("slurm")) as command:
        yield command


class Queue:
    """Slurm's commands, run in a project."""

    def __init__(self, inside, project):
        self.inside, self.project = inside, project

    def __call__(self, *command, **environment):
        return succeed(self.inside(self.project, *command), **environment).strip()

    def submit(self, *arguments, **environment):
        return self(*SBATCH, *arguments, **environment)

    def state(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))

    def logs(self):
        return "".join(log.read_text() for log in sorted(self.project.glob("slurm-*.out")))

    def wait_until(self, condition):
        deadline = time.monotonic() + 150
        while not condition():
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.2)

    def outcome(self, job):
        """Once it has left the queue: its state, and how often it was requeued."""
        self.wait_until(lambda: not self("squeue", "--noheader", f"--jobs={job}"))
        state = self.state(job)
        return state["JobState"], int(state["Restarts"])

    def preempt(self):
        self.submit("--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    def remove_pmix(self):
        """From here on, the job's srun has every plugin but that."""
        settings = dict(re.findall(r"(\w+) += (.*)", self("scontrol", "show", "config")))
        plugins, conf = self.project.parent / "plugins", self.project.parent / "slurm.conf"
        plugins.mkdir()
        for plugin in Path(settings["PluginDir"]).glob("*.so"):
            if "pmix" not in plugin.name:
                (plugins / plugin.name).symlink_to(plugin)
        conf.write_text(f"{Path(settings['SLURM_CONF']).read_text()}PluginDir={plugins}\n")
        self.add_to_environment(f"export SLURM_CONF={conf}")

    def add_to_environment(self, line):
        with (self.project / "launch/environment.sh").open("a") as environment:
            environment.write(f"{line}\n")


@pytest.fixture
def queue(inside, tmp_path):
    queue = Queue(inside, project_in(tmp_path))
    yield queue
    queue("scancel", "--user=root")


@pytest.fixture
def echoing(inside, tmp_path):
    return Queue(inside, echoing_project(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_job_that_is_warned_and_then_preempted_ends_as_an_unbroken_one(queue, launcher):
    project, layout = queue.project, ("-N2", "--gpus-per-node=1")
    (project / "mine.yaml").write_text("base: configs/quickstart.yaml\nrun_dir: unbroken")
    assert queue.outcome(queue.submit(*layout, SCRIPT, "mine.yaml", *RECIPE)) == ("COMPLETED", 0)

    if launcher == "mpirun":
        queue.remove_pmix()
    job = queue.submit(*layout, SCRIPT, *RECIPE, SLOWLY)
    queue.wait_until(lambda: announced(project, 1).get("step", 0) >= 3)
    first = announced(project, 1)["pid"]
    queue("scancel", "--batch", "--signal=USR1", job)  # as --signal=B:USR1 does
    queue.wait_until(lambda: announced(project, 1)["pid"] != first)
    queue.preempt()
    queue.wait_until(lambda: queue.logs().count("requeueing") == 2)
    (project / "hurry").touch()
    assert queue.outcome(job) == ("COMPLETED", 2)

    log = (project / f"slurm-{job}.out").read_text()
    assert re.search("stopped by SIGUSR1.*requeueing.*resuming.*stopped by.*requeueing.*resuming.*finished", log, re.S)
    assert ("mpirun starts the ranks" in log) == (launcher == "mpirun") and not list(project.glob(".stopped*"))
    run_dir = project / f"runs/job-{job}"
    assert summary_of(run_dir)["world_size"] == 2
    assert weights_of(run_dir) == weights_of(project / "unbroken")
    assert history_of(run_dir) == history_of(project / "unbroken")


@pytest.mark.parametrize(
    ("plugin", "nodes", "event", "outcome"),
    [
        ("pmix", 2, "preemption", ("COMPLETED", 1)),
        pytest.param("none", 1, "preemption", ("COMPLETED", 1), marks=pytest.mark.slow),
        pytest.param("none", 2, "preemption", ("COMPLETED", 1), marks=pytest.mark.slow),
        ("pmix", 1, "--signal=TERM", ("COMPLETED", 0)),
        ("none", 1, "--signal=TERM", ("COMPLETED", 0)),
        ("none", 2, "--quiet", ("CANCELLED", 0)),
    ],
)
def test_term_lets_the_ranks_save_and_requeues_only_a_preempted_job(queue, plugin, nodes, event, outcome):
    (queue.project / "train.py").write_text(PATIENT)
    job = queue.submit(f"-N{nodes}", "--gres=gpu:1", SCRIPT, SLURM_MPI_TYPE=plugin)
    run_dir = queue.project / f"runs/job-{job}"
    queue.wait_until(lambda: len(list(run_dir.glob("started-*"))) == nodes)
    if event == "preemption":
        queue.preempt()
    else:
        queue("scancel", event, job)
    assert queue.outcome(job) == outcome, queue.logs()
    assert len(list(run_dir.glob("saved-*"))) == nodes, queue.logs()


@pytest.mark.slow
def test_a_job_that_fails_after_a_preemption_is_not_requeued_again(queue):
    (queue.project / "train.py").write_text(f"{PATIENT}sys.exit(3)\n")
    job = queue.submit("--gres=gpu:1", SCRIPT)
    queue.wait_until(lambda: list(queue.project.glob("runs/*/started-*")))
    queue.preempt()
    assert queue.outcome(job) == ("FAILED", 1)


def test_a_job_that_is_cancelled_while_it_saves_stays_cancelled(queue):
    (queue.project / "train.py").write_text(PATIENT.replace("SIGTERM, save", "SIGTERM, signal.SIG_IGN"))
    job = queue.submit("--gres=gpu:1", SCRIPT)
    queue.wait_until(lambda: list(queue.project.glob("runs/*/started-*")))
    queue("scancel", "--batch", "--signal=USR1", job)
    queue("scancel", job)
    assert queue.outcome(job) == ("CANCELLED", 0)


@pytest.mark.parametrize("plugin", ["pmix", "none"])
def test_a_failing_job_is_not_requeued(queue, plugin):
    job = queue.submit("-N2", "--gres=gpu:2", SCRIPT, "optimizer.lrr=1", SLURM_MPI_TYPE=plugin)
    assert queue.outcome(job) == ("FAILED", 0)
    assert queue.logs().count("did you mean lr?") == 1


def test_a_task_of_an_array_requeues_only_itself(queue):
    (queue.project / "train.py").write_text(PATIENT)
    job = queue.submit("--gres=gpu:1", "--array=0-1", SCRIPT)
    queue.wait_until(lambda: len(list(queue.project.glob(f"runs/job-{job}/[01]/started-*"))) == 2)
    assert queue.state(f"{job}_1")["JobId"] == job  # so `scontrol requeue` of its job id would hit both
    queue("scancel", "--batch", "--signal=USR1", f"{job}_1")
    assert queue.outcome(f"{job}_1") == ("COMPLETED", 1)
    (queue.project / "hurry").touch()
    assert queue.outcome(f"{job}_0") == ("COMPLETED", 0)


def test_a_sweep_names_its_runs_by_what_differs(queue):
    swept = {
        "optimizer.lr=0.1": "optimizer.lr=0.1",
        "optimizer={lr: 0.2} # 1/5, 'a' $b": "optimizer={lr: 0.2} # 1%2F5, 'a' $b",
    }
    briefly = (*TINY, "model={name: mlp, hidden: []}", "train.duration=1 steps", "run_dir=my sweep")
    job = queue.submit("--gres=gpu:1", "--array=0-1", SCRIPT, *briefly, "--sweep", *swept)
    assert [queue.outcome(f"{job}_{task}") for task in (0, 1)] == [("COMPLETED", 0)] * 2, queue.logs()
    assert [history_of(queue.project / "my sweep" / name)[0]["lr"] for name in swept.values()] == pytest.approx(
        [0.1, 0.2]
    )


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ("--gres=gpu:1", "--sweep a=1 a=2", "submit it with --array=0-1"),
        ("--gres=gpu:1 --array=2", "--sweep a=1 a=2", "submit it with --array=0-1"),
        ("--gres=gpu:1 --array=0", "--sweep a=1 a=1", "names an override twice"),
        ("--gres=gpu:1 --array=0", "--sweep 0.1", "only key=value can follow --sweep"),
        ("-N2 --gpus=5", "", "GPU counts differ; use --gpus-per-node"),
        ("--gres=gpu:1 --export=ALL,SLURM_MPI_TYPE=none,DISTAMP_CONTAINER=a.sif", "", "a container needs srun"),
    ],
)
def test_a_wrong_submission_is_explained(echoing, options, arguments, message):
    assert echoing.outcome(echoing.submit(*options.split(), SCRIPT, *arguments.split())) == ("FAILED", 0)
    assert message in echoing.logs() and not take_echoes(echoing.project)


@pytest.mark.parametrize(
    ("options", "nodes", "tasks", "cores"),
    [
        ("--gres=gpu:8", 1, 8, 8),
        ("-N2 --gres=gpu:a100:8", 2, 8, 8),
        ("--gpus-per-node=8", 1, 8, 8),
        ("-N2 --gpus-per-node=a100:2 --cpus-per-gpu=12", 2, 2, 12),
        ("--gpus=3", 1, 3, 8),
        ("--gpus-per-task=1 --ntasks=2", 1, 2, 8),
        ("-N2 --cpus-per-gpu=5", 2, 4, 5),
        ("--gpus-per-node=0 --ntasks-per-node=3 --mincpus=6", 1, 3, 2),
    ],
)
def test_tasks_cores_and_memory_follow_the_gpus(echoing, options, nodes, tasks, cores):
    job = echoing.submit(*options.split(), SCRIPT, *AWKWARD)
    assert echoing.outcome(job)[0] == "COMPLETED", echoing.logs()
    assert f"cpu={nodes * tasks * cores},mem={nodes * tasks * cores * 3}G," in echoing.state(job)["TRES"]
    echoes = take_echoes(echoing.project)
    assert [echo["arguments"] for echo in echoes] == [AWKWARD] * nodes * tasks
    assert len({echo["host"] for echo in echoes}) == nodes
    for echo in echoes:
        assert echo["environment"]["SLURM_CPUS_PER_TASK"] == str(cores)
        if "=0" not in options:  # each task sees all of its node's GPUs, as NCCL needs
            assert len(echo["environment"]["CUDA_VISIBLE_DEVICES"].split(",")) == tasks


@pytest.mark.parametrize("cause", ["no plugin", "a plugin that Open MPI 5 does not speak"])
def test_without_pmix_mpirun_starts_the_ranks_with_each_nodes_own_gpus(echoing, cause):
    if cause == "no plugin":
        echoing.remove_pmix()
    else:
        echoing.add_to_environment("export SLURM_MPI_TYPE=pmi2")
    other = echoing.submit("--nodelist=n1", "--gres=gpu:1", "--output=/dev/null", "--wrap=sleep 100")
    echoing.wait_until(lambda: echoing.state(other)["JobState"] == "RUNNING")
    job = echoing.submit("-N2", "--gres=gpu:2", SCRIPT, "-n", *AWKWARD)
    assert echoing.outcome(job) == ("COMPLETED", 0), echoing.logs()
    echoing("scancel", other)
    echoes = take_echoes(echoing.project)
    assert [echo["arguments"] for echo in echoes] == [["-n", *AWKWARD]] * 4
    assert {echo["environment"]["OMPI_COMM_WORLD_SIZE"] for echo in echoes} == {"4"}
    gpus = sorted((echo["host"], echo["environment"]["CUDA_VISIBLE_DEVICES"]) for echo in echoes)
    assert gpus == [("n1", "1,2")] * 2 + [("n2", "0,1")] * 2


@pytest.mark.parametrize("plugin", ["pmix", "none"])
def test_on_one_node_only_slurm_listens_on_the_network(queue, plugin):
    (queue.project / "train.py").write_text(LISTENING)
    job = queue.submit("--gres=gpu:2", SCRIPT, SLURM_MPI_TYPE=plugin)
    assert queue.outcome(job) == ("COMPLETED", 0), queue.logs()
    exposed = [line for line in (queue.project / "sockets").read_text().splitlines() if not clusters.is_local(line)]
    assert exposed and all(re.search(r'"(slurm\w+|srun)"', line) for line in exposed)


def test_srun_and_mpirun_get_the_transport_of_horovodrun(queue):
    report = (
        "import json, os, distamp\nif distamp.init().rank == 0:\n    json.dump(dict(os.environ), open('seen', 'w'))"
    )
    (queue.project / "train.py").write_text(report)
    for plugin in ("pmix", "none"):
        assert queue.outcome(queue.submit("-N2", "--gres=gpu:1", SCRIPT, SLURM_MPI_TYPE=plugin))[0] == "COMPLETED"
        seen = json.loads((queue.project / "seen").read_text())
        assert (seen["OMPI_MCA_pml"], seen["OMPI_MCA_btl"]) == ("ob1", "^openib,ofi,uct")


def test_srun_without_pmix_is_refused(inside, tmp_path):
    project = project_in(tmp_path)
    output = fail(inside(project, "srun", "-N2", "--mpi=none", *python("train.py", *TINY)))
    assert "has 2 tasks" in output and "srun --mpi=pmix" in output
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    ("image", "program", "expected"),
    [
        ("my image.sif", "apptainer", "exec|--nv|--bind|{0}|--pwd|{0}|my image.sif|"),
        ("lab#distamp", "srun", "--container-image=lab#distamp|--container-workdir={0}|--container-mounts={0}:{0}|"),
    ],
)
def test_the_command_that_a_container_runtime_gets(echoing, tmp_path, image, program, expected):
    """With a stand-in, since Slurm here has neither runtime."""
    (tmp_path / program).write_text("#!/bin/sh\nprintf '%s|' \"$@\" >called\n")
    (tmp_path / program).chmod(0o755)
    echoing.add_to_environment(f"PATH={tmp_path}:$PATH")
    assert echoing.outcome(echoing.submit("--gres=gpu:1", SCRIPT, "a b", DISTAMP_CONTAINER=image))[0] == "COMPLETED"
    assert (echoing.project / "called").read_text().endswith(expected.format(echoing.project) + "python|train.py|a b|")
