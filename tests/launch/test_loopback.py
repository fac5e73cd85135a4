"""A job on one machine listens on loopback or not at all. Host a of the two has a network to tell them apart by."""

import pytest

import clusters
from launching import python, succeed
from projects import LISTENING, project_in

pytestmark = pytest.mark.xdist_group("hosts")
ELASTIC = ["--min-np", "2", "--host-discovery-script", "echo localhost:1; echo a:1"]


@pytest.fixture(scope="module")
def inside(tmp_path_factory):
    with clusters.two_hosts(tmp_path_factory.mktemp("hosts")) as command:
        yield command


def open_ports(inside, folder, launch):
    """What the job has open to other hosts while it runs, and what it has open to this one."""
    project = project_in(folder)
    (project / "train.py").write_text(LISTENING)
    site = ("NCCL_SOCKET_IFNAME=eth0", "OMPI_MCA_btl=^openib", "LD_PRELOAD=libm.so.6")
    succeed(inside(project, *site, *launch))
    lines = [line for line in (project / "sockets").read_text().splitlines() if "sshd" not in line]
    local = [line for line in lines if clusters.is_local(line)]
    return [line for line in lines if line not in local], local


@pytest.mark.parametrize(
    "launch",
    [
        ["launch/local.sh"],
        ["launch/mpi.sh", "-H", "a:2", "-i", "eth0"],
        python("train.py"),
        python("train.py", ranks=2, launcher=["--gloo"]),
        python("train.py", ranks=2, launcher=ELASTIC),
    ],
    ids=["local.sh", "mpi.sh", "no launcher", "gloo", "elastic"],
)
def test_a_job_on_one_machine_opens_no_port_to_others(inside, tmp_path, launch):
    exposed, local = open_ports(inside, tmp_path, launch)
    assert not exposed
    assert local or launch == python("train.py")


def test_a_job_on_two_hosts_does(inside, tmp_path):
    exposed, _ = open_ports(inside, tmp_path, ["launch/mpi.sh", "-H", "a:1,b:1"])
    assert exposed
