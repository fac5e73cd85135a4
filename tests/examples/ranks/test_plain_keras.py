"""The examples on any rank count, and with accumulation, against plain Keras on the whole batch."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import distamp
from launching import ROOT, TINY, metrics_of, summary_of
from user_code import SEEN

RANKS = [1, 3]
IS_SLOW = True
EXAMPLES, STEPS, RATE = 48, 3, 0.3  # each update has all examples, so their order does not matter
BY_WEIGHTS = {"reduction": "mean_with_sample_weight"}
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True, **BY_WEIGHTS)


@pytest.fixture(params=[1, 2], ids=["at once", "accumulated"])
def trained(request, train, cluster, monkeypatch):
    """Trains an example. Returns its run directory, its data, and a compiled twin of its model as it started."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *overrides):
        example = importlib.import_module(name)
        run_dir = train(
            f"batch={{global: {EXAMPLES}, reference: {EXAMPLES}, accumulate: {request.param}, per_rank: {EXAMPLES}}}",
            f"optimizer={{name: sgd, lr: {RATE}, momentum: 0}}",
            f"train.duration={STEPS} steps",
            "schedule={name: constant, warmup: 0}",
            "log.every=1 steps",
            *overrides,
            base=str(ROOT / f"examples/{name}.yaml"),
            hooks=[{"name": "user_code:Watch"}],
            fork=example.train,
            kind=getattr(example, "Config", distamp.Config),
        )
        twin = keras.models.clone_model(SEEN["run"].model)
        twin.set_weights(SEEN["first_weights"])
        return run_dir, SEEN["run"].data, twin

    return run


def assert_trains_alike(run_dir, twin, *batch, **compiled):
    twin.compile(keras.optimizers.SGD(RATE), **compiled)
    losses = [twin.train_on_batch(*batch, return_dict=True)["loss"] for _ in range(STEPS)]
    assert [line["loss"] for line in metrics_of(run_dir) if "loss" in line] == pytest.approx(losses, rel=1e-4)
    for ours, theirs in zip(SEEN["run"].model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6)


def test_distillation(trained, train):
    data = (*TINY, f"data.examples={EXAMPLES}")
    teacher_dir = train(*data, "model={name: mlp, hidden: [8]}", name="teacher")
    run_dir, data, twin = trained("distillation", *data[:1], data[-1], f"teacher={teacher_dir}", "temperature=2")
    x, y = data.train.read(np.arange(EXAMPLES))
    wanted = keras.ops.softmax(distamp.load_model(teacher_dir)(x / 255) / 2)

    def loss(y, logits):
        imitation = keras.losses.categorical_crossentropy(wanted, logits / 2, from_logits=True)
        return 2 * imitation + keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True) / 2

    assert_trains_alike(run_dir, twin, x / 255, y, loss=loss)


def test_segmentation(trained):
    run_dir, data, twin = trained("segmentation", "data={examples: 60, size: 12, augment: []}")
    x, y = data.train.arrays
    weights = np.where(y != np.roll(y, 1, axis=2), 3, 1) * (y != 255)
    assert_trains_alike(run_dir, twin, x / 255, y % 255, weights, loss=CROSS_ENTROPY)

    x, y = data.test.arrays
    predicted, true = np.argmax(twin(x / 255), axis=-1)[y != 255], y[y != 255]
    overlaps = [((predicted == c) & (true == c)).sum() / ((predicted == c) | (true == c)).sum() for c in range(3)]
    scores = summary_of(run_dir)["eval"]
    assert (scores["miou"], scores["accuracy"]) == pytest.approx(
        (np.mean(overlaps), np.mean(predicted == true)), abs=2e-3
    )


def test_tabular(trained):
    run_dir, data, twin = trained("tabular", f"data.examples={EXAMPLES}", "eval.patience=null")
    losses = {
        "leaves": keras.losses.BinaryCrossentropy(from_logits=True, **BY_WEIGHTS),
        "spending": keras.losses.MeanSquaredError(**BY_WEIGHTS),
    }
    assert_trains_alike(run_dir, twin, *data.train.arrays, loss=losses, loss_weights=dict.fromkeys(losses, 0.5))

    x, y, weights = data.test.arrays
    outputs, scores = twin(x), summary_of(run_dir)["eval"]
    assert scores["auc"] == pytest.approx(float(keras.metrics.AUC(from_logits=True)(y["leaves"], outputs["leaves"])))
    error = np.average(np.abs(outputs["spending"][:, 0] - y["spending"]), weights=weights["spending"])
    assert scores["spending_error"] == pytest.approx(error, rel=1e-4)


def test_tagging(trained):
    run_dir, data, twin = trained("tagging", f"data.examples={EXAMPLES}")
    (x, y), test = (next(iter(split.dataset.padded_batch(EXAMPLES))) for split in (data.train, data.test))
    assert_trains_alike(run_dir, twin, x, y, tf.cast(x > 0, tf.float32), loss=CROSS_ENTROPY)
    loss = twin.test_on_batch(*test, tf.cast(test[0] > 0, tf.float32))
    assert summary_of(run_dir)["eval"] | {"accuracy": 0} == pytest.approx(
        {"loss": loss, "accuracy": 0, "examples": 12}, rel=1e-4
    )
