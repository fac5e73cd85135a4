"""Runs the tests in tests/ranks on every rank of a real launch."""

import re

import pytest

from launching import python, succeed


@pytest.mark.parametrize(
    ("module", "ranks"),
    [
        ("agreement", 1),
        ("agreement", 3),
        ("overflow", 3),
        ("loop", 3),
        ("resume", 2),
        ("library", 3),
        ("graph", 2),
        ("recipes", 2),
        ("insight", 2),
        ("half_precision", 1),
    ],
)
def test_on_ranks(module, ranks):
    # -x, because ranks that went on after a failure on one would be out of step.
    pytest_command = ("-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", f"tests/ranks/test_{module}.py")
    output = succeed(python(*pytest_command, ranks=ranks), timeout=600)
    assert len(re.findall(r"\d+ passed", output)) == ranks, output
