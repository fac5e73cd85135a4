"""A run refuses packages that distamp's patches were not written for."""

import os

import pytest

from distamp import DistampError
from distamp.internals import horovod_edits, versions
from launching import fail, python

JOIN = python("-c", "import distamp; distamp.init()")


def pretend_installed(folder, name, version):
    (folder / f"{name}-{version}.dist-info").mkdir()
    (folder / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.mark.parametrize(
    ("name", "version", "fix"),
    [
        ("horovod", "0.28.1", "run `distamp setup`"),
        ("horovod", "0.28.1+cpu.h0ef71d3c52", "run `distamp setup`"),
        ("tensorflow", "2.22.99", "run `distamp setup`"),
        ("tensorflow", "2.21.0", "tensorflow is 2.21.0; run `pip install 'tensorflow<"),
        ("keras", "3.99.0", "keras is 3.99.0; run `pip install 'keras<"),
    ],
)
def test_a_run_refuses_it_in_one_line_with_no_compiler_at_hand(tmp_path, name, version, fix):
    pretend_installed(tmp_path, name, version)
    (line,) = fail(JOIN, PYTHONPATH=str(tmp_path), PATH=os.devnull).splitlines()
    assert line.startswith("error: ") and fix in line


def test_a_new_edit_makes_the_build_stale(monkeypatch):
    versions.require_supported()
    monkeypatch.setattr(horovod_edits, "EDITS", horovod_edits.EDITS[:-1])
    with pytest.raises(DistampError, match="run `distamp setup`"):
        versions.require_supported()


def test_a_build_that_does_not_load_is_one_line(tmp_path):
    (tmp_path / "horovod.py").write_text("raise OSError('libmpi.so.40: cannot open shared object file')")
    (line,) = fail(JOIN, PYTHONPATH=str(tmp_path)).splitlines()
    assert "libmpi.so.40" in line and "`distamp setup --rebuild`" in line
