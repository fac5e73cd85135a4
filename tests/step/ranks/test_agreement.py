"""Any rank count and accumulation gives what one float64 process does."""

import numpy as np
import pytest

import reference
import user_code
from launching import metrics_of, summary_of

RANKS = [1, 3]
STEPS, BATCH = 12, 24
TOLERANCE = {"fp32": 1e-5, "fp16": 5e-3, "bf16": 5e-2}


def final_weights(run_dir):
    model = user_code.reference_mlp()
    model.load_weights(run_dir / "model.weights.h5")
    return model.get_weights()


@pytest.fixture
def recipe(npz):
    return {
        "data": npz(reference.examples(101), reference.examples(101, seed=2)),
        "model": {"name": "user_code:reference_mlp"},
        "batch": {"global": BATCH, "reference": BATCH},
        "train": {"duration": f"{STEPS} steps"},
        "schedule": {"name": "constant", "warmup": "4 steps"},
        "eval": {"every": "1000 steps"},
    }


def expected(lr, **options):
    rates = [lr * min(t / 4, 1) for t in range(1, STEPS + 1)]
    return reference.train(reference.stream(*reference.examples(101), BATCH, STEPS), rates, **options)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("mode", ["fp32", "fp16"])
def test_train_py_with_clipping_and_decay(cluster, train, recipe, mode, xla, accumulate):
    run_dir = train(
        f"precision.mode={mode}",
        f"train.xla={xla}",
        f"batch.per_rank={BATCH // cluster.size // accumulate}",
        "optimizer={lr: 0.2, weight_decay: 0.05, clip_norm: 0.7}",
        "log.every=4 steps",
        **recipe,
    )
    history, losses = expected(0.2, decay=0.05, clip=0.7)
    assert reference.relative_error(final_weights(run_dir), history[-1]) < TOLERANCE[mode]
    for without in ({"decay": 0.05}, {"clip": 0.7}):  # each of the two matters more than the tolerance
        assert reference.relative_error(expected(0.2, **without)[0][-1], history[-1]) > 4 * TOLERANCE[mode]
    logged = [line["loss"] for line in metrics_of(run_dir) if "loss" in line]
    assert logged == pytest.approx(np.reshape(losses, (3, 4)).mean(axis=1), rel=TOLERANCE[mode])
    assert summary_of(run_dir)["precision"] == mode


@pytest.mark.parametrize(
    ("override", "tolerance"),
    [("precision.mode=bf16", "bf16"), ("precision.wire=fp16", "fp16"), ("train.eager=true", "fp32")],
)
def test_other_ways_to_run(train, recipe, override, tolerance):
    run_dir = train(override, "optimizer.lr=0.2", **recipe)
    error = reference.relative_error(final_weights(run_dir), expected(0.2)[0][-1])
    assert error < TOLERANCE[tolerance]
    assert (error > TOLERANCE["fp32"]) == (tolerance != "fp32")  # half precision really was used
    assert metrics_of(run_dir)[0]["loss_scale"] == (2**15 if tolerance == "fp16" else 1)


@pytest.mark.parametrize(
    ("name", "lr", "options"),
    [
        ("sgd", 0.2, {"nesterov": True}),
        ("sgd", 0.2, {"momentum": 0.0}),
        ("adamw", 0.02, {"epsilon": 0.01}),
        ("lars", 0.5, {"trust": 0.05}),
        ("lamb", 0.05, {"epsilon": 0.01}),
    ],
)
def test_each_optimizer_matches_its_paper(train, recipe, name, lr, options):
    run_dir = train(optimizer={"name": name, "lr": lr, "weight_decay": 0.1, **options}, **recipe)
    history, _ = expected(lr, name=name, decay=0.1, **options)
    assert reference.relative_error(final_weights(run_dir), history[-1]) < 1e-4


def test_ema_is_evaluated_and_saved_but_does_not_disturb_training(train, recipe):
    run_dir = train("optimizer.lr=0.2", "train.ema=0.8", "eval.every=5 steps", **recipe)
    average, *later = expected(0.2)[0]
    for weights in later:
        average = [0.8 * old + 0.2 * new for old, new in zip(average, weights, strict=True)]
    assert reference.relative_error(final_weights(run_dir), average) < 1e-5
    loss, _ = reference.scores(average, *reference.examples(101, seed=2))
    assert summary_of(run_dir)["eval"]["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("examples", [2, 101, 65_537])
def test_evaluation_counts_every_example_once(train, recipe, npz, examples):
    test = reference.examples(examples, seed=3)
    recipe |= {"data": npz(reference.examples(101), test), "batch": {"per_rank": 7 if examples < 1000 else 500}}
    run_dir = train("train.duration=1 steps", "task.label_smoothing=0.1", **recipe)
    loss, accuracy = reference.scores([w.astype(float) for w in final_weights(run_dir)], *test)
    assert summary_of(run_dir)["eval"] == pytest.approx({"loss": loss, "accuracy": accuracy, "examples": examples})
