"""`distamp setup`. The build itself is what `make test` has just run."""

import re
import tomllib
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from distamp import DistampError
from distamp.cli import toolchain
from launching import ROOT, succeed


def test_a_second_call_only_proves_the_build():
    output = succeed(["distamp", "setup"], PIP_NO_INDEX="1")
    assert "2-rank allreduce" in output and "works" in output
    assert "building" not in output


def test_the_lock_pins_every_dependency_within_its_bounds():
    lines = (ROOT / "requirements.lock").read_text().splitlines()[1:]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in lines)
    locked = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    del project["optional-dependencies"]["benchmark"]  # a peer, which set-up does not install
    for requirement in map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values())):
        assert requirement.name == "distamp" or locked[canonicalize_name(requirement.name)] in requirement.specifier


def test_only_a_cuda_12_toolkit_is_taken(tmp_path, monkeypatch):
    nvcc = tmp_path / "bin/nvcc"
    nvcc.parent.mkdir()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(toolchain.shutil, "which", lambda name: name if name == str(nvcc) and nvcc.exists() else None)
    with pytest.raises(DistampError, match="needs the CUDA 12 toolkit, but there is no nvcc"):
        toolchain.find_cuda()
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'")
    nvcc.chmod(0o755)
    with pytest.raises(DistampError, match=r"is release 11\.8"):
        toolchain.find_cuda()
    nvcc.write_text(nvcc.read_text().replace("11.8", "12.6"))
    assert toolchain.find_cuda() == tmp_path


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(DistampError, match=r"needs g\+\+ and make"):
        toolchain.require_compilers()
