"""Every optimizer that Keras ships, on ranks, against itself alone on the whole batch. Also the config's groups."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers.schedules import ExponentialDecay

import distamp
import reference
from distamp import DistampError
from every_optimizer import BATCHES, LOSS, MAKERS, X, Y, by_map, plain
from fine_tuning import named_mlp

RANKS = [2]


def stepper(cluster, model, optimizer, **options):
    step = distamp.TrainStep(model, optimizer, lambda batch: LOSS(batch[1], model(batch[0])), **options)
    return lambda x, y: step((x[cluster.rank :: cluster.size], y[cluster.rank :: cluster.size]))


@pytest.mark.parametrize("name", MAKERS)
def test_each_optimizer_gives_what_it_gives_alone(cluster, name):
    assert len(MAKERS) >= 15
    model = named_mlp()
    step = stepper(cluster, model, distamp.DistributedOptimizer(MAKERS[name]()))
    for batch in BATCHES:
        step(*batch)
    assert reference.relative_error(model.get_weights(), plain(MAKERS[name]()).get_weights()) < 1e-4


@pytest.mark.parametrize("xla", [False, True])
def test_a_multi_optimizer_skips_an_overflow_while_its_schedules_go_on(cluster, xla):
    model, optimizer = named_mlp(), distamp.DistributedOptimizer(by_map(), loss_scale=128, wire="fp32")
    step, (x, y) = stepper(cluster, model, optimizer, xla=xla), BATCHES[0]
    step(np.where(np.arange(12)[:, None] == 1, np.nan, x), y)
    step(x, y)
    later = by_map()
    later.optimizers[0].learning_rate = ExponentialDecay(0.025, 1, 0.5)
    assert optimizer.skipped_steps.numpy() == 1
    assert reference.relative_error(model.get_weights(), plain(later, BATCHES[:1]).get_weights()) < 1e-4


def test_a_multi_optimizer_under_fit_with_an_average_and_through_a_file(cluster, tmp_path):
    model = named_mlp()
    alone = by_map(use_ema=True, ema_momentum=0.5)
    expected = plain(alone, [(X, Y)] * 3)
    alone.finalize_variable_values(expected.trainable_weights)
    distamp.compile(model, by_map(use_ema=True, ema_momentum=0.5), loss=LOSS)
    share = slice(cluster.rank, None, cluster.size)
    model.fit(tf.data.Dataset.from_tensors((X[share], Y[share])), epochs=3, verbose=0)
    assert reference.relative_error(model.get_weights(), expected.get_weights()) < 1e-4
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert all(np.array_equal(a, b) for a, b in zip(loaded.variables, model.optimizer.variables, strict=True))


def test_a_run_with_a_multi_optimizer_unfreezes_and_resumes_exactly(train, npz):
    def fork(run):
        data, model = distamp.load_data(run.config.data), named_mlp()
        run.plan(examples=len(data.train))
        model.layers[0].trainable = False
        optimizer = distamp.DistributedOptimizer(by_map())
        step = distamp.TrainStep(model, optimizer, lambda batch: LOSS(batch.targets, model(batch.inputs)))
        run.track(model=model, optimizer=optimizer)
        for batch in run.batches(data.train):
            if run.step == 2:
                model.layers[0].trainable = True
            run.log(step(batch))
        results.append(model.get_weights())

    results, options = [], {"fork": fork, "data": npz((X, Y), (X, Y)), "batch": {"global": 12, "reference": 12}}
    train("train.duration=6 steps", name="whole", **options)
    train("train.duration=6 steps", hooks=[{"name": "mishaps:Signal", "step": 4}], **options)
    train("train.duration=6 steps", **options)
    assert all(map(np.array_equal, *results, strict=True))
    assert not np.allclose(results[0][0], reference.initial_weights()[0])


@pytest.mark.parametrize("name", ["sgd", "adamw", "lars", "lamb"])
def test_groups_give_layers_their_own_rate_and_decay(train, npz, name):
    groups = [{"match": "head/kernel", "weight_decay": 0}, {"match": "kernel|body", "lr_factor": 0.1}]
    run_dir = train(
        "train.duration=4 steps",
        data=npz((X, Y), (X, Y)),
        model={"name": "fine_tuning:named_mlp"},
        batch={"global": 12, "reference": 12},
        optimizer={"name": name, "lr": 0.1, "weight_decay": 0.3, "groups": groups},
        schedule={"name": "constant", "warmup": 0},
    )
    weights, slots = reference.initial_weights(), [{}, {}, {}, {}]
    epsilon = 1e-6 if name == "lamb" else 1e-8
    for t, batch in enumerate(BATCHES, 1):
        each = zip(
            weights, reference.gradients(weights, *batch), slots, [0.01, 0.01, 0.1, 0.1], [0.3, 0, 0, 0], strict=True
        )
        weights = [reference.update(name, w, g, s, t, lr, decay, epsilon=epsilon) for w, g, s, lr, decay in each]
    assert reference.relative_error(distamp.load_model(run_dir).get_weights(), weights) < 1e-4


def test_a_group_that_matches_nothing_is_refused(train, npz):
    with pytest.raises(DistampError, match=r"'haed' to match; the paths are .*head/kernel"):
        train("optimizer.groups=[{match: haed}]", data=npz((X, Y), (X, Y)), model={"name": "fine_tuning:named_mlp"})
