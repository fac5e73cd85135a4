"""These tests run on every rank of one launch; test_on_ranks.py starts it."""

import os
from pathlib import Path

import pytest
import yaml

import distamp


@pytest.fixture(scope="session", autouse=True)
def cluster():
    return distamp.init()


@pytest.fixture(autouse=True)
def fp32_by_default():
    distamp.set_precision("fp32")


@pytest.fixture
def shared_path(cluster, tmp_path):
    """Rank 0's scratch folder."""
    return Path(cluster.gather(str(tmp_path))[0])


@pytest.fixture
def train(cluster, shared_path):
    """Runs train.py's `train` in this launch, and returns the run directory."""
    import train as template
    from distamp.cluster.interruptions import Interruptions
    from distamp.cluster.job import supervise
    from distamp.config import Command, load_config
    from distamp.data import load_data

    def run(*overrides, name="run", eval_only=False, benchmark=False, **sections):
        path = shared_path / f"{name}-{os.getpid()}.yaml"
        defaults = {"run_dir": str(shared_path / name), "precision": {"mode": "fp32"}}
        path.write_text(yaml.safe_dump(defaults | sections))
        config = load_config(path, overrides)
        command, data = Command(config, name, eval_only=eval_only, benchmark=benchmark), load_data(config.data)
        supervise(
            lambda job: template.train(job, command, data),
            config.cluster.timeout,
            Interruptions(config.cluster.time_limit),
        )
        cluster.gather("rank 0 has written its files")
        return shared_path / name

    return run


@pytest.fixture
def npz(cluster, shared_path):
    import numpy as np

    def write(train, test):
        path = shared_path / "arrays.npz"
        if cluster.rank == 0:
            np.savez(path, x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
        cluster.gather("written")
        return {"name": "npz", "path": str(path)}

    return write
