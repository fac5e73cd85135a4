"""train.py's loop, data and run directory."""

import json
import math
import shutil

import keras
import numpy as np
import pytest

from comparing import is_same_everywhere
from distamp import DistampError
from distamp.config import load_config
from distamp.data import ArraySource, DataSet
from launching import ROOT, TINY, metrics_of, summary_of, weights_of
from pictures import feed_of
from user_code import SEEN

RANKS = [3]
WATCH = {"name": "user_code:Watch"}
LINEAR = "model={name: mlp, hidden: []}"


@pytest.mark.parametrize(("examples", "per_rank"), [(101, 4), (65_537, 1000)])
def test_each_example_is_seen_once_an_epoch(cluster, examples, per_rank):
    source = ArraySource(np.arange(examples), np.arange(examples))
    steps = math.ceil(2 * examples / (per_rank * cluster.size))
    feed = feed_of(DataSet(source, source, 2, readers=3), per_rank, cluster.rank, cluster.size)
    batches = feed.training(seed=5, batches=steps)
    seen = np.array(cluster.gather([x.numpy().tolist() for x, *_ in batches]))
    first, second = seen.transpose(1, 0, 2).ravel()[: 2 * examples].reshape(2, examples)
    assert sorted(first) == sorted(second) == list(range(examples))
    assert (first != second).mean() > 0.9


def test_ranks_that_start_apart_end_identical_and_hooks_share_a_seed(cluster, train):
    noise = {"name": "user_code:AddNoise", "stddev": 0.01}
    train(
        *TINY,
        "model.name=user_code:different_on_each_rank",
        f"train.duration={3 * cluster.size} steps",
        hooks=[WATCH, noise],
    )
    run = SEEN["run"]
    assert is_same_everywhere(cluster, [*run.model.weights, *run.optimizer.variables])
    assert SEEN["events"] == [("before", 0), ("after", 1), ("before", 1), ("after", 2), ("before", 2), ("after", 3)]
    assert len(set(SEEN["seeds"])) == 3


def test_replicas_that_differ_stop_the_run_at_the_next_check(cluster, train, shared_path):
    hooks = [WATCH, {"name": "user_code:AddNoise", "stddev": 1e-6, "only_rank": cluster.size - 1}]
    with pytest.raises(DistampError, match=rf"replicas differ at step 2: .*kernel on rank {cluster.size - 1}"):
        train(*TINY, LINEAR, "eval.every=2 steps", hooks=hooks)
    assert not (shared_path / "run/summary.json").exists()


@pytest.mark.parametrize(("duration", "message"), [("1000 epochs", "each of the last"), ("9 steps", "in all")])
def test_a_loss_that_stays_nan_stops_the_run(train, shared_path, duration, message):
    with pytest.raises(DistampError, match=f"NaN or inf .*{message}"):
        train(*TINY, LINEAR, f"train.duration={duration}", "task.name=user_code:NotANumber")
    assert not (shared_path / "run/summary.json").exists()


def test_the_run_directory_holds_the_contract_and_its_config_repeats_the_run(cluster, train):
    recipe = ("data.augment=[flip, crop]", "model={widths: [4], hidden: 8, dropout: 0.1}", "train.duration=2 epochs")
    run_dir = train(*TINY, *recipe, "log.every=3 steps", "schedule.warmup=1 epochs")
    steps, per_epoch, peak = 24 // cluster.size, 12 // cluster.size, 0.05 * cluster.size
    summary, lines = summary_of(run_dir), metrics_of(run_dir)
    assert summary.pop("examples_per_second") > 0
    assert summary.pop("usage")["compute"] > 0
    assert summary == {
        "half_precision_share": 0,
        "world_size": cluster.size,
        "global_batch": 8 * cluster.size,
        "learning_rate": pytest.approx(peak),
        "steps": steps,
        "precision": "fp32",
        "eval": lines[-1]["eval"],
    }
    assert [line["step"] for line in lines if "eval" in line] == [per_epoch, steps]
    assert [line["step"] for line in lines if "loss" in line] == sorted({*range(3, steps, 3), steps})
    assert set(lines[0]) == {
        "step",
        "epoch",
        "loss",
        "accuracy",
        "lr",
        "loss_scale",
        "skipped_steps",
        "examples_per_second",
    }
    assert (lines[0]["lr"], lines[0]["epoch"]) == pytest.approx((peak * 3 / per_epoch, 3 / per_epoch))

    saved = load_config(run_dir / "config.yaml").model_dump(by_alias=True, exclude={"run_dir"})
    assert weights_of(train(name="again", **saved)) == weights_of(run_dir)
    assert weights_of(train("seed=1", name="other", **saved)) != weights_of(run_dir)


def test_intervals_of_time_fall_on_the_same_step_everywhere(cluster, train):
    run_dir = train(*TINY, LINEAR, "eval.every=0.01 seconds", "log.every=0.01 seconds", "train.duration=20 epochs")
    assert sum("eval" in line for line in metrics_of(run_dir)) > 2


def test_a_subclassed_model_with_a_stock_optimizer(train):
    optimizer = "optimizer={name: 'keras.optimizers:RMSprop', lr: 0.002, scaling: none, rho: 0.8}"
    run_dir = train(*TINY, "model={name: 'user_code:Subclassed', width: 32}", optimizer, "train.duration=30 epochs")
    assert summary_of(run_dir)["eval"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=user_code:with_softmax", "remove its last softmax"),
        ("model.name=user_code:with_one_output", "should give 10 logits"),
        ("model={name: 'user_code:Subclassed', widht: 3}", "model.widht is an unknown key.*did you mean width"),
        ("model.name=user_code:Subclased", "did you mean Subclassed"),
        ("model.name=nowhere:build", "no module nowhere"),
        ("hooks=[{name: 'user_code:Misspelt'}]", "unknown method after_steps"),
        ("hooks=[{name: 'user_code:AddNoise'}]", "missing a required argument: 'stddev'"),
    ],
)
def test_mistakes_in_the_users_code_are_named(train, override, message):
    with pytest.raises(DistampError, match=message):
        train(*TINY, override)


def test_ranks_with_different_configs_are_refused(cluster, train):
    with pytest.raises(DistampError, match="rank 1 has another config"):
        train(*TINY, f"seed={cluster.rank}")


def test_a_run_of_format_1_opens_whole(cluster, train, shared_path, capsys):
    """On three ranks, as it was made, since it has batch norm."""
    fixture = ROOT / "tests/fixtures/format-1"
    cluster.on_rank_0(lambda: str(shutil.copytree(fixture, shared_path / "run", symlinks=True)))
    saved = load_config(fixture / "config.yaml").model_dump(by_alias=True, exclude={"run_dir"})
    train(eval_only=True, **saved)
    expected = json.loads((fixture / "expected.json").read_text())
    assert cluster.rank > 0 or json.loads(capsys.readouterr().out)["eval"] == pytest.approx(
        expected["at_stop"], rel=1e-4
    )
    train(**saved | {"hooks": [*saved["hooks"], WATCH]})
    with np.load(fixture / "checkpoints/examples-000000000000120.npz") as stored:
        groups = {"weights": SEEN["first_weights"], "slots": SEEN["first_slots"]}
        for group, arrays in groups.items():
            assert len(arrays) == sum(key.startswith(group) for key in stored)
            assert all(np.array_equal(array, stored[f"{group}/{index}"]) for index, array in enumerate(arrays))
    # Its own release scored the averaged weights with batch norm's live statistics.
    run = SEEN["run"]
    for variable, average in run.optimizer.averages()[: len(run.model.trainable_weights)]:
        variable.assign(average)
    x, y = run.data.test.read(np.arange(20))
    loss = keras.losses.sparse_categorical_crossentropy(y, run.model(x / 255), from_logits=True)
    assert np.mean(loss) == pytest.approx(expected["at_end"]["loss"], rel=1e-4)


def test_a_run_of_format_2_opens_whole(cluster, train, shared_path):
    """It was stopped at step 10 of 16, and has slots, averages, a hook's state and a frozen layer."""
    fixture = ROOT / "tests/fixtures/format-2"
    cluster.on_rank_0(lambda: str(shutil.copytree(fixture, shared_path / "run", symlinks=True)))
    saved = load_config(fixture / "config.yaml").model_dump(by_alias=True, exclude={"run_dir"})
    run_dir = train(**saved | {"hooks": [*saved["hooks"], WATCH]})
    assert SEEN["events"][0] == ("before", 10)
    assert summary_of(run_dir)["eval"] == pytest.approx(json.loads((fixture / "unbroken.json").read_text()), rel=1e-4)
