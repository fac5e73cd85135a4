"""Stopping, resuming, and refusing to."""

import json

import numpy as np
import pytest

from comparing import bits_of
from distamp import DistampError
from distamp.run import checkpoint_files
from launching import TINY, history_of, metrics_of, summary_of, weights_of
from mishaps import RECIPE, hook
from user_code import SEEN

RANKS = [2]
SMALL = (*TINY, "batch.global=24", "model={name: mlp, hidden: [4]}", "log.every=1 steps", "checkpoint.every=2 steps")
WATCH = {"name": "user_code:Watch"}


def checkpoints_in(run_dir):
    return sorted((run_dir / "checkpoints").glob("examples-*.npz"))


def stopped_at(run_dir):
    assert not (run_dir / "summary.json").exists()
    return json.loads((run_dir / "stopped.json").read_text())


@pytest.mark.parametrize("more", [(), ("batch.accumulate=2", "train.xla=true")])
def test_a_run_stopped_by_each_signal_ends_as_an_unbroken_one(cluster, train, more):
    tally = hook("Tally")
    unbroken = train(*RECIPE, *more, name="unbroken", hooks=[tally])
    for step, rank, kind in [(3, 1, "SIGUSR1"), (7, 0, "SIGTERM"), (12, 1, "SIGINT")][: 1 if more else 3]:
        run_dir = train(*RECIPE, *more, hooks=[tally, hook("Signal", step=step, rank=rank, kind=kind)])
        stop = stopped_at(run_dir)
        assert stop["reason"] == kind and stop["step"] in (step, step + 1)
    train(*RECIPE, *more, hooks=[tally])
    assert weights_of(run_dir) == weights_of(unbroken)
    assert history_of(run_dir) == history_of(unbroken)
    assert not (run_dir / "stopped.json").exists()


def test_a_stop_in_a_long_step_does_not_cost_another(train):
    run_dir = train(*SMALL, hooks=[hook("Sleep", seconds=0.3), hook("Signal", step=3, rank=1)])
    assert stopped_at(run_dir)["step"] == 3


def test_an_interrupted_evaluation_is_made_up_for(train, monkeypatch):
    recipe = ("data.name=mishaps:signalling_data", *SMALL[1:], "train.duration=2 epochs", "train.ema=0.5")
    unbroken = train(*recipe, name="unbroken")
    monkeypatch.setenv("SIGNAL_IN_EVALUATION", "1")
    run_dir = train(*recipe)
    assert stopped_at(run_dir)["step"] == 5 and not any("eval" in line for line in metrics_of(run_dir))
    monkeypatch.delenv("SIGNAL_IN_EVALUATION")
    train(*recipe)
    assert history_of(run_dir) == history_of(unbroken)


def test_a_time_limit_stops_the_run(train):
    run_dir = train(*SMALL, "cluster.time_limit=1 seconds")
    assert stopped_at(run_dir) == {"step": 1, "steps": 20, "reason": "cluster.time_limit"}


def test_only_rank_0_needs_to_see_the_run_directory(cluster, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(*SMALL, "run_dir=here", hooks=[hook("Signal", step=3)])
    train(*SMALL, "run_dir=here", hooks=[WATCH])
    assert SEEN["events"][0] == ("before", 4)
    assert (tmp_path / "here").exists() == (cluster.rank == 0)


def test_the_last_and_the_best_are_kept_and_eval_only_repeats_the_figures(cluster, train, capsys):
    recipe = (*SMALL, "checkpoint.keep=2", "eval.every=2 steps", "train.duration=10 epochs")
    ruin = hook("Forget", after=30)
    run_dir = train(*recipe, hooks=[ruin])
    evaluations = [line for line in metrics_of(run_dir) if "eval" in line]
    best = max(evaluations, key=lambda line: line["eval"]["accuracy"])["step"]
    assert best < 38
    assert [checkpoint_files.read(path).progress.step for path in checkpoints_in(run_dir)] == [best, 38, 40]
    assert checkpoint_files.read(run_dir / "checkpoints/best.npz").progress.step == best

    files = {path: path.read_bytes() for path in run_dir.glob("*.*") if path.name != ".lock"}
    capsys.readouterr()
    train(*recipe, eval_only=True)
    assert cluster.rank > 0 or json.loads(capsys.readouterr().out) == evaluations[-1]
    train(*recipe, hooks=[ruin])  # a finished run stays as it is
    assert {path: path.read_bytes() for path in files} == files


def test_a_damaged_checkpoint_falls_back_and_none_sound_stops(cluster, train, capsys):
    unbroken = train(*SMALL, name="unbroken")
    run_dir = train(*SMALL, hooks=[hook("Signal", step=9)])

    def flip_a_bit(path):
        content = bytearray(path.read_bytes())
        content[content.index(b"NUMPY", len(content) // 2) + 123] ^= 1  # in an array's first value
        path.write_bytes(content)

    cluster.on_rank_0(lambda: flip_a_bit(checkpoints_in(run_dir)[-1]))
    train(*SMALL, hooks=[WATCH])
    assert SEEN["events"][0] == ("before", 8)
    assert cluster.rank > 0 or "is damaged" in capsys.readouterr().err
    assert (weights_of(run_dir), history_of(run_dir)) == (weights_of(unbroken), history_of(unbroken))

    cluster.gather("all have read")
    cluster.on_rank_0(lambda: [path.write_bytes(path.read_bytes()[:500]) for path in checkpoints_in(run_dir)])
    with pytest.raises(DistampError, match="no checkpoint is sound"):
        train(*SMALL)
    assert history_of(run_dir) == history_of(unbroken)


def test_another_recipe_model_or_data_set_is_refused(train, npz):
    x, y = np.random.RandomState(0).rand(300, 4), np.arange(300) % 2
    data, recipe = npz((x, y), (x, y)), ("model={name: mlp, hidden: [4]}", "train.duration=2 epochs")
    run_dir = train(*recipe, data=data)
    before = weights_of(run_dir), metrics_of(run_dir)
    for override, message in [
        ("optimizer.lr=0.1", r"optimizer\.lr was 0\.05 and is now 0\.1"),
        ("model.hidden=[5]", r"model\.hidden was \[4\]"),
        ("optimizer.name=lars", r"optimizer\.name was sgd and is now lars\. Pass"),
        ("seed=1", "seed was 0"),
        ("train={duration: 1 epochs}", "longer, but not shorter"),
    ]:
        with pytest.raises(DistampError, match=message):
            train(*recipe, override, data=data)
    y[101] ^= 1
    with pytest.raises(DistampError, match="the data was 300"):
        train(*recipe, data=npz((x, y), (x, y)))
    assert (weights_of(run_dir), metrics_of(run_dir)) == before


def test_files_that_are_not_the_runs_own_are_never_lost(cluster, train, shared_path):
    def put(name, text):
        (shared_path / name).parent.mkdir()
        return (shared_path / name).write_text(text)

    cluster.on_rank_0(lambda: put("run/config.yaml", "# my notes") + put("theirs/metrics.jsonl", "theirs"))
    assert [path.read_text() for path in train(*SMALL).glob("config.before-*.yaml")] == ["# my notes"]
    with pytest.raises(DistampError, match="another program's metrics"):
        train(*SMALL, name="theirs")


def test_a_longer_run_keeps_its_warm_up_and_may_change_its_precision(cluster, train, capsys):
    recipe = (*SMALL, "schedule={name: polynomial, power: 1, warmup: 50%}")
    train(*recipe, "train.duration=2 epochs", "precision.mode=fp16")
    run_dir = train(*recipe, "train.duration=5 epochs")
    lines = [line for line in metrics_of(run_dir) if "lr" in line]
    shares = [1 / 4, 2 / 4, 3 / 4, 1] + [1 - t / 4 for t in range(4)] + [1 - t / 16 for t in range(4, 16)]
    assert [line["lr"] for line in lines] == pytest.approx([0.15 * share for share in shares])
    assert (lines[-1]["loss_scale"], summary_of(run_dir)["steps"]) == (1, 20)
    assert cluster.rank > 0 or "longer run" in capsys.readouterr().out


def test_another_runs_weights_start_a_fine_tune(train):
    source = train(*SMALL, name="source", hooks=[WATCH])
    trained = bits_of(SEEN["run"].model.weights)
    for index, origin in enumerate([source, source / "model.weights.h5", checkpoints_in(source)[-1]]):
        train(*SMALL, f"init_from={origin}", "optimizer.lr=0", "seed=3", name=f"tuned{index}", hooks=[WATCH])
        assert SEEN["events"][0] == ("before", 0) and bits_of(SEEN["run"].model.weights) == trained
    for origin in (source, checkpoints_in(source)[-1]):
        with pytest.raises(DistampError, match=r"this model|has changed"):
            train(*SMALL, f"init_from={origin}", "model.hidden=[5]", name="wider")


def test_a_steadily_slow_rank_is_named(cluster, train, capsys):
    train(*SMALL, hooks=[hook("Sleep", seconds=0.1, rank=1)])
    assert cluster.rank > 0 or "warning: rank 1 on" in capsys.readouterr().out
