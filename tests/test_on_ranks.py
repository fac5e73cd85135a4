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
def test_on_ranks(path, ranks):
    # -x, because ranks that went on after a failure on one would be out of step.
    output = succeed(python("-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", path, ranks=ranks), timeout=900)
    assert len(re.findall(r"\d+ passed", output)) == ranks, output
