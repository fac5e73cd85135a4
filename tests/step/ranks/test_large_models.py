"""A sharded optimizer and an embedding's rows, against plain Keras on the whole batch."""

import functools
import json
import math
import pkgutil
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf

import distamp
import reference
import user_code
from comparing import is_same_everywhere
from distamp import DistampError
from distamp.internals import fusion
from distamp.run import checkpoint_files
from distamp.run.matrix_work import matrix_work
from distamp.step import update
from every_optimizer import BATCHES, LOSS, MAKERS, X, Y, plain
from fine_tuning import named_mlp
from launching import TINY, history_of, weights_of
from mishaps import RECIPE, hook

RANKS = [3]
IS_SLOW = True
SHARD = "optimizer.shard=true"


@pytest.fixture
def sharded(train, npz):
    """Trains on BATCHES in a run whose optimizers are sharded, and returns the model and the optimizer."""

    def run(make_optimizer, *overrides, batches=BATCHES, make_model=named_mlp):
        def fork(run):
            data, model = distamp.load_data(run.config.data), make_model()
            run.plan(examples=len(data.train))
            optimizer = distamp.DistributedOptimizer(make_optimizer())
            step = distamp.TrainStep(model, optimizer, lambda batch: LOSS(batch[1], model(batch[0])))
            for _ in run.batches(data.train):
                step(tuple(part[run.cluster.rank :: run.cluster.size] for part in batches[run.step]))
            results.extend([model, optimizer])

        results, duration = [], f"train.duration={len(batches)} steps"
        train(SHARD, duration, *overrides, fork=fork, data=npz((X, Y), (X, Y)), batch={"global": 12, "reference": 12})
        return results

    return run


def with_a_constraint_and_a_frozen_bias():
    model = named_mlp()
    model.layers[0].kernel.constraint = keras.constraints.MaxNorm(0.5)
    model.layers[0].bias.trainable = False
    return model


@pytest.mark.parametrize("name", MAKERS)
def test_each_optimizer_gives_what_it_gives_whole(cluster, sharded, name):
    model, optimizer = sharded(MAKERS[name])
    alone = MAKERS[name]()
    assert reference.relative_error(model.get_weights(), plain(alone).get_weights()) < 1e-4
    assert is_same_everywhere(cluster, model.weights)
    for slot, expected in zip(optimizer.inner_optimizer.variables, alone.variables, strict=True):
        if slot.name != "learning_rate":  # a MultiOptimizer has one that nothing uses
            np.testing.assert_allclose(optimizer.whole(slot), expected.numpy(), rtol=1e-3, atol=1e-6, strict=True)


@pytest.mark.parametrize("how", ["train.xla=false", "train.xla=true", "train.eager=true", "the update alone in XLA"])
def test_clipping_constraints_and_a_skip(sharded, how, monkeypatch):
    if "=" not in how:
        monkeypatch.setattr(update.Update, "gains_from_xla", True)
        how = "train.xla=false"
    make = functools.partial(keras.optimizers.AdamW, 0.05, 0.1, global_clipnorm=0.1, epsilon=0.01)
    overflowing = (np.where(np.arange(12)[:, None] == 1, 1e30, BATCHES[0][0]).astype(np.float32), BATCHES[0][1])

    def make_model():
        model = with_a_constraint_and_a_frozen_bias()
        model.layers[0].activation = keras.activations.linear
        return model

    model, optimizer = sharded(make, how, batches=[*BATCHES[:2], overflowing, *BATCHES[2:]], make_model=make_model)
    assert optimizer.skipped_steps.numpy() == 1
    assert reference.relative_error(model.get_weights(), plain(make(), model=make_model()).get_weights()) < 1e-4


def test_each_rank_keeps_its_share_although_one_variable_is_most_of_the_model(cluster, sharded):
    def lopsided():
        layers = [keras.layers.Dense(width) for width in (300, 300, reference.CLASSES)]
        return keras.Sequential([keras.Input((reference.FEATURES,)), *layers])

    model, optimizer = sharded(keras.optimizers.Adam, make_model=lopsided)
    kept = sum(math.prod(slot.shape) for slot in optimizer.inner_optimizer.variables)
    assert kept == pytest.approx(2 * model.count_params() / cluster.size, rel=0.01)


def test_an_optimizer_that_may_need_all_variables_is_refused(sharded):
    class Coupled(keras.optimizers.SGD):
        def _backend_update_step(self, gradients, variables, rate):
            super()._backend_update_step(gradients, variables, rate / tf.linalg.global_norm(gradients))

    with pytest.raises(DistampError, match=r"Coupled\._backend_update_step may need all"):
        sharded(Coupled)


def test_a_run_resumes_with_sharding_on_or_off_and_ends_with_its_average(cluster, train):
    recipe = (*RECIPE, "optimizer.clip_norm=1")
    whole = train(*recipe, name="whole")
    for step, setting in [(3, SHARD), (7, "optimizer.shard=false")]:
        run_dir = train(*recipe, setting, hooks=[hook("Signal", step=step)])
        assert json.loads((run_dir / "stopped.json").read_text())["step"] in (step, step + 1)
    train(*recipe, SHARD)
    assert weights_of(run_dir) == weights_of(whole) and history_of(run_dir) == history_of(whole)
    found, expected = (checkpoint_files.read_newest(each / "checkpoints").arrays for each in (run_dir, whole))
    assert found.keys() == expected.keys() and all(np.array_equal(found[key], expected[key]) for key in expected)


def test_a_step_that_is_compiled_between_its_products_resumes_exactly(train, monkeypatch):
    monkeypatch.setattr(fusion, "LEAST_WORK", 1)
    monkeypatch.setattr(update, "LARGE_VARIABLE", 1)
    recipe = (*(each.replace("fp16", "bf16") for each in RECIPE), SHARD)
    whole = train(*recipe, name="whole")
    train(*recipe, hooks=[hook("Signal", step=3)])
    assert weights_of(train(*recipe)) == weights_of(whole)


def test_a_failed_save_of_shards_ends_all_ranks(train, monkeypatch):
    def fill_the_disk(path, **arrays):
        np.asarray(arrays["optimizer/slots/1"])
        raise OSError(28, "")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(DistampError, match="No space left"):
        train(*RECIPE, SHARD)


def test_saving_and_loading_hold_one_array_at_a_time(train):
    class Peak:
        def __enter__(self):
            tracemalloc.start()

        def __exit__(self, *error):
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    def measured(method):
        def wrapper(*arguments, **options):
            with Peak():
                return method(*arguments, **options)

        return wrapper

    peaks, layer_bytes = [], 4 * 512 * 512
    recipe = (*TINY, "batch.global=24", f"model={{name: mlp, hidden: {[512] * 13}}}", "optimizer.name=adamw")
    methods = ["storage.Storage.save", "storage.Storage._open", "state.State.restore"]
    with pytest.MonkeyPatch.context() as patch:
        for name in [*(f"distamp.run.{method}" for method in methods), "distamp.hooks.Results.on_end"]:
            patch.setattr(name, measured(pkgutil.resolve_name(name)))
        train(*recipe, "train.duration=1 steps")
        train(*recipe, "train.duration=2 steps")
    assert len(peaks) >= 2 and max(peaks) < 5 * layer_bytes  # the state has 36 of them


def recommender():
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int64")
    table = keras.layers.Embedding(2**16, 8)
    pooled = keras.layers.GlobalAveragePooling1D()(table(ids) + table(ids // 2))
    return keras.Model(ids, keras.layers.Dense(reference.CLASSES)(pooled))


@pytest.mark.parametrize("how", [{}, {"xla": True}, {"eager": True}])
def test_an_embedding_travels_as_rows_to_the_dense_result(cluster, how, monkeypatch):
    sizes, allreduce = [], type(cluster).allreduce
    monkeypatch.setattr(type(cluster), "allreduce", lambda *each: sizes.append(each[1].shape) or allreduce(*each))
    make = functools.partial(keras.optimizers.AdamW, 0.05, 0.1, global_clipnorm=0.1, epsilon=0.01)
    model, twin, alone, random = recommender(), recommender(), make(), np.random.RandomState(0)
    optimizer = distamp.DistributedOptimizer(make(), loss_scale=128, wire="fp32")

    def loss_of(model, batch):
        """A batch of single tokens gives the table no gradient."""
        return LOSS(batch[1], model(batch[0]) if batch[0].shape[1] > 1 else model.layers[-1](tf.ones((4, 8))))

    step = distamp.TrainStep(model, optimizer, functools.partial(loss_of, model), **how)
    for lengths in [(3, 3, 3), (2, 1, 3), (3, 3, 3)]:  # rows repeat, on one rank and between ranks
        batches = [(random.randint(20, size=(4, length)), random.randint(3, size=4)) for length in lengths]
        step(batches[cluster.rank])
        with tf.GradientTape() as tape:
            loss = sum(loss_of(twin, batch) for batch in batches) / len(batches)
        alone.apply(list(map(tf.convert_to_tensor, tape.gradient(loss, twin.weights))), twin.weights)
    for found, expected in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert is_same_everywhere(cluster, model.weights)
    assert max(shape.num_elements() or 0 for shape in sizes) < 2**12


def deep(input_shape, num_outputs):
    x = inputs = keras.Input(input_shape)
    for _ in range(12):
        normed = keras.layers.BatchNormalization()(keras.layers.Dense(16)(x))
        x = x + keras.layers.Dense(input_shape[-1])(keras.layers.Dropout(0.2)(keras.ops.gelu(normed)))
    return keras.Model(inputs, keras.layers.Dense(num_outputs)(x))


@pytest.mark.parametrize("xla", [False, True])
def test_recomputing_changes_no_weight_statistic_or_mask(train, npz, xla):
    class Products:
        def on_end(self, run, summary):
            counts.append(len(matrix_work(run.train_steps[0].graph)))

    counts, user_code.Products, user_code.deep = [], Products, deep
    options = {"data": npz((X, Y), (X, Y)), "model": {"name": "user_code:deep"}, "batch": {"global": 24}}
    plain, recomputed = (
        distamp.load_model(
            train(
                f"train={{duration: 3 steps, xla: {xla}, recompute: {on}}}",
                "optimizer.lr=0.001",
                name=f"run{on}",
                hooks=[{"name": "user_code:Products"}],
                **options,
            )
        ).get_weights()
        for on in (False, True)
    )
    assert counts[1] >= counts[0] + 12  # of the forward pass's 25
    for found, expected in zip(recomputed, plain, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
