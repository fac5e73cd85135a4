"""The launch scripts on one machine."""

import pytest

from launching import ROOT, fail, succeed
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
