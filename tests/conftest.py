"""A test in a folder named ranks runs on every rank of one launch, which test_on_ranks.py starts."""

import os
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import settings

import distamp  # before any test imports TensorFlow, as in train.py

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def joined_and_in_fp32(request):
    if request.path.parent.name == "ranks":
        request.getfixturevalue("cluster")
        distamp.set_precision("fp32")


@pytest.fixture(scope="session")
def cluster():
    return distamp.init()


@pytest.fixture
def shared_path(cluster, tmp_path):
    """Rank 0's scratch folder."""
    return Path(cluster.gather(str(tmp_path))[0])


@pytest.fixture
def train(cluster, shared_path):
    """Runs train.py's `train`, or that of a `fork`, in this launch, and returns the run directory."""
    import train as template
    from distamp.config import Command, load_config
    from distamp.entry import execute

    def run(
        *overrides, name="run", fork=template.train, kind=distamp.Config, eval_only=False, benchmark=False, **sections
    ):
        path = shared_path / f"{name}-{os.getpid()}.yaml"
        defaults = {"run_dir": str(shared_path / name), "precision": {"mode": "fp32"}}
        path.write_text(yaml.safe_dump(defaults | sections))
        execute(fork, Command(load_config(path, overrides, kind), name, eval_only=eval_only, benchmark=benchmark))
        cluster.gather("rank 0 has written its files")
        return shared_path / name

    return run


@pytest.fixture
def npz(cluster, shared_path):
    def write(train, test):
        path = shared_path / "arrays.npz"
        cluster.gather("nobody reads the last one any more")
        if cluster.rank == 0:
            np.savez(path, x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
        cluster.gather("written")
        return {"name": "npz", "path": str(path)}

    return write
