"""A new head, frozen weights in checkpoints, and the trackers."""

import shutil
import socket
import time

import numpy as np
import pytest

import distamp
import reference
from distamp import DistampError
from distamp.cli.predict import predict
from distamp.hooks import trackers
from distamp.run import checkpoint_files
from launching import metrics_of, summary_of

RANKS = [2]
IS_SLOW = True
X, Y = reference.examples(48)
STOP = {"name": "mishaps:Signal", "step": 3}


@pytest.fixture
def small(npz):
    return {
        "data": npz((X, Y), (X, Y)),
        "model": {"name": "fine_tuning:nested"},
        "batch": {"global": 12, "reference": 12},
        "train": {"duration": "6 steps"},
        "log": {"every": "2 steps"},
    }


@pytest.fixture(autouse=True)
def nothing_leaves_this_machine(monkeypatch, tmp_path):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "WANDB_X_DISABLE_STATS", "WANDB_X_DISABLE_META"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("origin", "classes"), [("", 2), ("checkpoints/best.npz", 2), ("", 3)])
def test_a_new_head_takes_all_weights_but_the_last_layers(train, npz, small, origin, classes):
    old = train("eval.every=6 steps", name="old", **small)
    small |= {"data": npz((X, Y % classes), (X, Y % classes)), "optimizer": {"lr": 0}, "seed": 1}
    fresh = distamp.load_model(train(name="fresh", **small)).weights
    tuned = distamp.load_model(train(init_from={"path": str(old / origin), "head": "new"}, **small)).weights
    for variable, expected in zip(tuned, [*distamp.load_model(old).weights[:-2], *fresh[-2:]], strict=True):
        assert np.array_equal(variable, expected) == variable.trainable  # batch norm's statistics have moved on


def test_predict_gives_a_regressions_numbers_for_a_pipeline(train, small, shared_path):
    run_dir = train("task.name=regression", **small | {"data": {"name": "fine_tuning:regression_pipeline"}})
    predict(run_dir, "test", shared_path / "numbers.csv", batch=2)
    rows = np.loadtxt(shared_path / "numbers.csv", delimiter=",", skiprows=1, usecols=(0, 1))
    expected = distamp.load_model(run_dir)(2 * reference.examples(10)[0][:7])
    np.testing.assert_allclose(rows, np.c_[np.arange(7), expected], rtol=1e-4)


def test_frozen_weights_are_checked_repaired_and_cleared_away(cluster, train, small, tmp_path):
    snapshot = checkpoint_files.read_newest(train(**small) / "checkpoints")
    snapshot.progress.best_examples = None

    def save(value):
        snapshot.progress.examples += 1
        snapshot.arrays["teacher/weights/0"] = np.full(20_000, value, np.float32)
        checkpoint_files.write(tmp_path / "checkpoints", snapshot, keep=2)
        return list(tmp_path.glob("checkpoints/frozen/*"))

    (stored,) = save(1)
    written = stored.stat().st_mtime_ns
    assert save(1) == [stored] and stored.stat().st_mtime_ns == written
    stored.write_bytes(stored.read_bytes()[:-1] + b"\1")
    with pytest.raises(DistampError, match=f"{stored.name} fail their checksum"):
        checkpoint_files.read_newest(tmp_path / "checkpoints")
    save(1)
    shutil.copytree(tmp_path / "checkpoints", tmp_path / "moved")
    np.testing.assert_array_equal(checkpoint_files.read_newest(tmp_path / "moved").arrays["teacher/weights/0"], 1)
    assert len(save(2)) == 2 and len(save(2)) == 1 and not stored.exists()


def stopped_and_resumed(train, small, hook):
    assert (train(hooks=[hook, STOP], **small) / "stopped.json").exists()
    run_dir = train("train.duration=8 steps", hooks=[hook], **small)
    return run_dir, {line["step"]: line["loss"] for line in metrics_of(run_dir) if "loss" in line}


def test_mlflow_gets_one_run_across_a_stop(cluster, train, small, shared_path):
    uri = f"sqlite:///{shared_path}/mlflow.db"
    run_dir, losses = stopped_and_resumed(train, small, {"name": "mlflow", "uri": uri, "experiment": "trial"})
    if cluster.rank == 0:
        import mlflow

        client = mlflow.MlflowClient(uri)
        (tracked,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
        history = client.get_metric_history(tracked.info.run_id, "train/loss")
        assert [(each.step, each.value) for each in history] == list(losses.items()) and len(losses) == 4
        data, accuracy = tracked.data, summary_of(run_dir)["eval"]["accuracy"]
        assert data.metrics["eval/accuracy"] == data.metrics["summary/eval/accuracy"] == accuracy
        assert (data.params["train.duration"], data.tags["now.train.duration"]) == ("6 steps", "8 steps")
        assert tracked.info.status == "FINISHED" and data.metrics["summary/world_size"] == 2


def test_wandb_gets_one_run_across_a_stop(cluster, train, small):
    run_dir, losses = stopped_and_resumed(train, small, {"name": "wandb", "mode": "offline"})
    if cluster.rank == 0:
        records = [
            record for path in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")) for record in read_wandb(path)
        ]

        def values(items):
            return {item.key or item.nested_key[0]: item.value_json for item in items}

        ids = [record.run.run_id for record in records if record.HasField("run")]
        assert len(ids) == 2 and len(set(ids)) == 1
        lines = [values(record.history.item) for record in records]
        assert {int(line["step"]): float(line["train/loss"]) for line in lines if "train/loss" in line} == losses
        assert any('"8 steps"' in values(record.config.update).get("train", "") for record in records)
        summary = {key: value for record in records for key, value in values(record.summary.update).items()}
        assert float(summary["summary/eval/accuracy"]) == summary_of(run_dir)["eval"]["accuracy"]


def read_wandb(path):
    """Its offline file is a LevelDB log after a header of 7 bytes. These are too short to reach a second block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position = path.read_bytes(), 7
    assert len(content) < 2**15
    while position < len(content):
        end = position + 7 + int.from_bytes(content[position + 4 : position + 6], "little")
        yield Record.FromString(content[position + 7 : end])
        position = end


@pytest.mark.parametrize("hangs", [False, True], ids=["refuses", "hangs"])
def test_a_tracker_that_is_down_stops_nothing(cluster, train, small, monkeypatch, capsys, hangs):
    monkeypatch.setattr(trackers, "LAST_WAIT_SECONDS", 1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if hangs:
            server.listen()
        uri, started = cluster.gather(f"http://127.0.0.1:{server.getsockname()[1]}")[0], time.monotonic()
        run_dir = train(hooks=[{"name": "mlflow", "uri": uri}], **small)
    assert summary_of(run_dir)["steps"] == 6 and time.monotonic() - started < 100  # MLflow gives up after 120
    assert ("warning: mlflow has not got all of this run" in capsys.readouterr().err) == (cluster.rank == 0)


def test_a_tracker_that_comes_back_gets_what_it_has_missed(cluster, train, small, monkeypatch):
    steps, failures = [], [OSError("down")]

    def log(self, values, step, seconds):
        if failures:
            raise failures.pop()
        steps.extend([step] if "train/loss" in values else [])

    for name, method in {"log": log, "open": print, "summarize": print, "close": print}.items():
        monkeypatch.setattr(trackers.Mlflow, name, method)
    train(hooks=[{"name": "mlflow"}], **small)
    assert steps == ([2, 4, 6] if cluster.rank == 0 else [])
