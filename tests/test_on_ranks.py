"""Runs each file in a folder named ranks on every rank of a real launch, for each count in its line `RANKS = [...]`."""

import json
import re

import pytest

from launching import ROOT, python, succeed


def launches():
    for path in sorted(ROOT.glob("tests/*/ranks/test_*.py")):
        (counts,) = re.findall(r"^RANKS = (\[.*?\])", path.read_text(), re.MULTILINE)
        marks = [pytest.mark.slow] if "\nIS_SLOW = True" in path.read_text() else []
        yield from (pytest.param(path, ranks, id=f"{path.stem}-{ranks}", marks=marks) for ranks in json.loads(counts))


@pytest.mark.parametrize(("path", "ranks"), list(launches()))
def test_on_ranks(path, ranks, tmp_path):
    # -x, because ranks that went on after a failure on one would be out of step.
    command = python("-m", "pytest", "-x", "-q", "--color=no", "-p", "no:cacheprovider", path, ranks=ranks)
    # In a shared root, another pytest could clear rank 0's folder away while slower ranks still read it.
    output = succeed(command, timeout=900, PYTEST_DEBUG_TEMPROOT=str(tmp_path))
    assert len(re.findall(r"\d+ passed", output)) == ranks, output
