"""Two hosts over ssh."""

import base64
import json
import os
import shutil

import pytest

import clusters
from launching import TINY, TRAIN, environment, fail, python, succeed, summary_of
from pretend import fake_driver, with_gpus
from projects import AWKWARD, echoing_project, project_in, take_echoes

pytestmark = pytest.mark.xdist_group("hosts")


@pytest.fixture(scope="module")
def inside(tmp_path_factory):
    with clusters.two_hosts(tmp_path_factory.mktemp("hosts")) as command:
        yield command


def test_both_launchers_train_and_the_fp16_wire_halves_the_bytes(inside, tmp_path):
    project, steps, parameters = project_in(tmp_path), 12, 192 * 4096 + 4096 + 4096 * 10 + 10
    recipe = (*TINY, "model={name: mlp, hidden: [4096]}", f"train.duration={2 * steps} steps")

    def sent_by_host_a():
        (link,) = json.loads(succeed(inside(project, "ip", "-json", "-stats", "link", "show", "eth0")))
        return link["stats64"]["tx"]["bytes"]

    launchers = {
        "fp32": ["launch/mpi.sh", "-H", "a:1,b:1", "--interface", "eth0", "--bind"],
        "fp16": python(TRAIN, ranks=2, launcher=["-H", "a:1,b:1"]),
    }
    sent = {}
    for wire, launcher in launchers.items():
        before = sent_by_host_a()
        succeed(inside(project, *launcher, *recipe, "precision.mode=fp32", f"precision.wire={wire}", f"run_dir={wire}"))
        sent[wire] = sent_by_host_a() - before
    assert sent["fp32"] == pytest.approx(4 * parameters * steps, rel=0.1)
    assert sent["fp16"] / sent["fp32"] == pytest.approx(0.5, abs=0.04)
    full, half = (summary_of(project / wire) for wire in launchers)
    assert full["world_size"] == half["world_size"] == 2
    assert half["eval"]["loss"] == pytest.approx(full["eval"]["loss"], rel=0.01)


def test_mpi_sh_brings_arguments_and_variables_to_the_other_host(inside, tmp_path):
    project = echoing_project(tmp_path)
    (project / "my hosts").write_bytes(
        b"\xef\xbb\xbf# as saved on Windows\r\na slots=1 max_slots=9\r\n\r\nb\r\nb # two"
    )
    settings = {"NCCL_DEBUG": "WARN", "HOROVOD_CYCLE_TIME": "3", "MY_OWN": "a 'b' $c"}
    succeed(inside(project, "launch/mpi.sh", "-f", "my hosts", "-i", "eth0", *AWKWARD), HOSTNAME="a", **settings)
    echoes = take_echoes(project)
    assert sorted(echo["host"] for echo in echoes) == ["a", "b", "b"]
    for echo in echoes:
        assert echo["arguments"] == AWKWARD
        assert echo["environment"].items() >= {**settings, "NCCL_SOCKET_IFNAME": "eth0"}.items()
        assert echo["environment"].get("HOSTNAME", echo["host"]) == echo["host"]
        assert echo["cores"] == len(os.sched_getaffinity(0))


def test_the_doctor_examines_both_hosts(inside, tmp_path):
    output = succeed(inside(tmp_path, "horovodrun", "-np", 2, "-H", "a:1,b:1", "distamp", "doctor"))
    assert " a, CPU" in output and " b, CPU" in output and output.count("Gbit/s") == 4
    assert output.count("no problems found") == 1


def test_the_jobs_secret_reaches_the_other_host_but_no_command_line(inside, tmp_path):
    """A stand-in for ssh notes the commands that come before the ranks'."""
    (tmp_path / "ssh").write_text(f'#!/bin/sh\necho "$@" >>commands\nexec {shutil.which("ssh")} "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    rank = (
        "import distamp, os, sys; distamp.init(); open('arguments', 'a').write(ascii(sys.argv[1:])); "
        "os.system('printenv _HOROVOD_SECRET_KEY >>keys; ps -eww -o args >>ps')"
    )
    launcher = ["--gloo", "--disable-cache", "-H", "a:1,b:1"]
    path = f"PATH={tmp_path}:{environment()['PATH']}"
    succeed(inside(tmp_path, path, *python("-c", rank, ranks=2, launcher=launcher), *AWKWARD))
    assert (tmp_path / "arguments").read_text() == ascii(AWKWARD) * 2
    key, other = (tmp_path / "keys").read_bytes().split()
    commands = (tmp_path / "commands").read_bytes()
    (settings,) = [line.split()[-1].rstrip(b"'") for line in commands.splitlines() if b"task_fn" in line]
    assert key == other and key not in commands + (tmp_path / "ps").read_bytes()
    assert b"job_key" in base64.b64decode(settings) and key not in base64.b64decode(settings)


def test_a_job_names_nccls_network_and_the_doctor_finds_infiniband_that_it_cannot_load(inside, tmp_path):
    (tmp_path / "infiniband/mlx5_0/ports/1").mkdir(parents=True)
    (tmp_path / "infiniband/mlx5_0/ports/1/state").write_text("4: ACTIVE\n")
    driver, job = fake_driver(tmp_path), {"has_nccl": True, "ranks": 2, "launcher": ["-H", "a:1,b:1"]}
    output = succeed(inside(tmp_path, *with_gpus(1, **job)), **driver | {"FAKE_ADAPTERS": "1"})
    assert output.count("NCCL uses") == output.count("NCCL uses InfiniBand or RoCE\n") == 1
    output = fail(inside(tmp_path, *with_gpus(1, "doctor", **job)), **driver)
    assert output.count("NCCL uses TCP, because InfiniBand (mlx5_0) is up, but libibverbs finds no adapter") == 1
    assert all(f"problem: NCCL falls back to TCP on {host}: " in output for host in "ab")
