"""`fit` on all ranks against plain Keras on the whole batch, for losses, metrics, callbacks and steps of any kind."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

import distamp
import reference
import user_code
from comparing import bits_of, is_same_everywhere
from distamp import DistampError

RANKS = [3]
IS_SLOW = True
RANDOM = np.random.RandomState(0)
X, Y = reference.examples(48)
WEIGHTS = RANDOM.rand(48) ** 3
TOKENS = RANDOM.randint(1, 9, (48, 7)) * (np.arange(7) < RANDOM.randint(1, 8, (48, 1)))
LOSS = losses.SparseCategoricalCrossentropy(from_logits=True)


def cross_entropy(**options):
    return losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def tagger():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input((None,), dtype="int64"), layers.Embedding(9, 4, mask_zero=True), layers.Dense(9)]
    )


def two_heads():
    keras.utils.set_random_seed(0)
    inputs = keras.Input(X.shape[1:])
    x = layers.Dense(4, "tanh", activity_regularizer="l2", kernel_regularizer="l2")(inputs)
    return keras.Model(inputs, {"a": layers.Dense(3)(x), "b": layers.Dense(3)(x)})


def assert_same_weights(ours, plain, tolerance=1e-5):
    for found, expected in zip(ours.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=tolerance)


MLP = user_code.reference_mlp
DIVISORS = {
    "mask": (tagger, (TOKENS, TOKENS[:, ::-1]), cross_entropy),
    "ignore_class": (MLP, (X, Y), lambda: cross_entropy(ignore_class=1)),
    "weights": (MLP, (X, Y, WEIGHTS), lambda: cross_entropy(reduction="mean_with_sample_weight")),
    "sum": (MLP, (X, Y, WEIGHTS), lambda: cross_entropy(reduction="sum")),
    "heads": (
        two_heads,
        (X, {"a": Y, "b": Y[::-1]}),
        lambda: {"a": cross_entropy(ignore_class=0), "b": cross_entropy(ignore_class=2)},
    ),
}


@pytest.mark.parametrize(
    ("kind", "accumulate", "options"),
    [
        *((kind, 1, {}) for kind in DIVISORS),
        ("mask", 2, {}),
        ("sum", 2, {"jit_compile": True}),
        ("heads", 1, {"jit_compile": True}),
        ("weights", 1, {"run_eagerly": True}),
    ],
)
def test_the_divisor_is_that_of_the_global_batch(cluster, kind, accumulate, options):
    build, arrays, loss = DIVISORS[kind]
    arrays = keras.tree.map_structure(lambda array: array[:43], arrays)  # so the last batch is short and uneven
    ours, plain = build(), build()
    optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(0.1), accumulate=accumulate)
    distamp.compile(ours, optimizer, loss=loss(), **options)
    batches, validation = distamp.shard(arrays, 8 // accumulate, shuffle=False), distamp.shard(arrays, 8, shuffle=False)
    found = ours.fit(batches, validation_data=validation, verbose=0).history
    plain.compile(keras.optimizers.SGD(0.1), loss=loss())
    whole = tf.data.Dataset.from_tensor_slices(arrays).batch(8 * cluster.size)
    expected = plain.fit(whole, validation_data=whole, shuffle=False, verbose=0).history
    assert_same_weights(ours, plain)
    assert (found["loss"], found["val_loss"]) == tuple(
        pytest.approx(expected[key], rel=1e-5) for key in ("loss", "val_loss")
    )


class Worst(keras.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst, self.rows = self.add_variable((), "zeros"), self.add_variable((), "zeros")

    def update_state(self, y, outputs, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y - outputs))))
        self.rows.assign_add(ops.cast(ops.shape(y)[0], "float32"))

    def result(self):
        return {"worst": self.worst.value, "rows": self.rows.value}


@pytest.mark.parametrize("validation", ["arrays", "split", "whole dataset", "own parts"])
def test_arrays_are_sharded_and_metrics_are_those_of_one_process(cluster, validation):
    y = np.float32(Y[:, None] > 0)

    def fit(optimizer, ranks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(1, "sigmoid")])
        model.compile(
            optimizer, "bce", metrics=[Worst(), keras.metrics.TruePositives(name="hits"), keras.metrics.AUC(name="auc")]
        )
        dataset = tf.data.Dataset.from_tensor_slices((X[:31], y[:31]))
        data = {
            "arrays": {"validation_data": (X[:31], y[:31])},
            "split": {"validation_split": 0.25},
            "whole dataset": {"validation_data": dataset.batch(5)},
            "own parts": {"validation_data": dataset.shard(ranks, cluster.rank % ranks).batch(5)},
        }[validation]
        return model.fit(
            X, y, batch_size=12 // ranks, epochs=2, shuffle=False, class_weight={0: 1, 1: 2}, verbose=0, **data
        ).history

    found, expected = (
        fit(distamp.DistributedOptimizer(keras.optimizers.SGD(0.5)), cluster.size),
        fit(keras.optimizers.SGD(0.5), 1),
    )
    assert found == {key: pytest.approx(values, rel=1e-4) for key, values in expected.items()}


def test_data_that_every_rank_would_train_on_whole_is_refused(cluster):
    model = MLP()
    distamp.compile(model, "sgd", loss=LOSS)
    with pytest.raises(DistampError, match=r"every rank has the same batches.*distamp\.shard"):
        model.fit(tf.data.Dataset.from_tensor_slices((X, Y)).batch(4), verbose=0)
    with pytest.raises(DistampError, match="in an order of its own"):
        model.fit(np.roll(X, cluster.rank, 0), np.roll(Y, cluster.rank), verbose=0)
    model.fit(X[cluster.rank :: 3], Y[cluster.rank :: 3], batch_size=4, verbose=0)
    assert model.optimizer.iterations.numpy() == 4


@pytest.mark.parametrize("form", ["dataset", "lists"])
def test_shard_pads_sequences_to_a_few_lengths(cluster, form):
    rows = [RANDOM.randint(1, 9, length) for length in RANDOM.randint(1, 40, 25)]
    data = (rows, rows)
    if form == "dataset":
        data = tf.data.Dataset.from_generator(
            lambda: zip(rows, rows, strict=True), output_signature=(tf.TensorSpec([None], tf.int64),) * 2
        )
    batches = distamp.shard(data, 4, shuffle=False)
    assert {x.shape[1] for x, _, _ in batches} <= {16, 32, 64} and len(batches) == 2
    ours, plain = tagger(), tagger()
    ours.layers[0].mask_zero = False  # the padding's weights are enough
    distamp.compile(ours, keras.optimizers.SGD(1.0), loss=LOSS)
    ours.fit(batches, verbose=0)
    plain.compile(keras.optimizers.SGD(1.0), loss=LOSS)
    for part in (rows[:12], rows[12:]):
        plain.train_on_batch(*[keras.utils.pad_sequences(part, padding="post")] * 2)
    assert_same_weights(ours, plain)


@pytest.mark.parametrize("form", ["arrays", "dataset", "its own map"])
def test_a_transform_draws_anew_for_each_example_and_epoch(cluster, form):
    keras.utils.set_random_seed(1)

    def noise(x):
        return x + (tf.random.uniform((), seed=1) if x == 0 else 0.0) + keras.random.uniform(())

    zeros = np.zeros(12, np.float32)
    data = zeros if form == "arrays" else tf.data.Dataset.range(12, output_type=tf.float32).map(lambda x: 0 * x).cache()
    batches = distamp.shard(data.map(noise), 2) if form == "its own map" else distamp.shard(data, 2, transform=noise)
    drawn = cluster.gather([np.concatenate(list(batches)).tolist() for _ in range(3)])
    assert len(set(np.ravel(drawn))) == 36


def test_a_dataset_that_is_sorted_by_class_is_shuffled_whole_or_refused(monkeypatch):
    sorted_by_class = tf.data.Dataset.range(60_000).map(lambda i: (i, i // 6000)).cache()
    assert len(set(next(iter(distamp.shard(sorted_by_class, 200)))[1].numpy())) == 10
    monkeypatch.setattr("distamp.data.user_pipeline.SHUFFLE_BYTES", 10**6)
    with pytest.raises(DistampError, match="sorted by its labels"):
        distamp.shard(sorted_by_class, 200)


def test_the_plan_reaches_the_optimizer_and_fit(cluster):
    plan = distamp.plan(examples=48, learning_rate=0.01, per_rank=4, global_batch=24, reference_batch=6)
    for rate in (distamp.schedule(plan, "constant"), plan.learning_rate):
        assert distamp.DistributedOptimizer(keras.optimizers.SGD(rate)).accumulate == 2
    for kind, peak in ((keras.optimizers.SGD, 0.04), (keras.optimizers.Adam, 0.02), (keras.optimizers.RMSprop, 0.02)):
        assert float(
            distamp.DistributedOptimizer(kind(distamp.schedule(plan, "constant"))).learning_rate
        ) == pytest.approx(peak)
    with pytest.raises(DistampError, match='pass scaling="sqrt"'):
        distamp.DistributedOptimizer(keras.optimizers.Adam(plan.learning_rate))

    model = MLP()
    distamp.compile(model, keras.optimizers.SGD(distamp.schedule(plan)), loss=LOSS)
    with pytest.raises(DistampError, match=r'is 0 after 10; give distamp\.plan duration="50 epochs"'):
        model.fit(X, Y, batch_size=4, epochs=50, verbose=0)
    model.fit(X, Y, batch_size=4, epochs=5, verbose=0)
    assert model.optimizer.iterations.numpy() == plan.steps


def test_an_outer_loss_scale_is_refused():
    with pytest.raises(DistampError, match="would hang inside a LossScaleOptimizer"):
        keras.optimizers.LossScaleOptimizer(distamp.DistributedOptimizer(keras.optimizers.SGD()))


def test_rows_with_nan_are_named_unless_the_model_fills_them_in():
    x = X.copy()
    x[[17, 30], 2] = np.nan
    model = MLP()
    distamp.compile(model, "sgd", loss=LOSS)
    with pytest.raises(DistampError, match="example 17 holds NaN or inf"):
        model.fit(x, Y, batch_size=2, epochs=2, verbose=0)
    model = keras.Sequential([layers.Lambda(ops.nan_to_num), MLP()])
    distamp.compile(model, "sgd", loss=LOSS)
    model.fit(x, Y, batch_size=2, epochs=2, verbose=0)
    assert model.optimizer.skipped_steps.numpy() == 0


def test_a_row_with_nan_is_named_in_a_loop_of_ones_own():
    x = np.where(np.arange(48)[:, None] % 20 == 7, np.nan, X)
    model, optimizer = MLP(), distamp.DistributedOptimizer(keras.optimizers.SGD())
    batches = distamp.shard(tf.data.Dataset.from_tensor_slices((x, Y)).cache(), 2, shuffle=False)
    for inputs, labels in batches:
        with tf.GradientTape() as tape:
            loss = LOSS(labels, model(inputs))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    with pytest.raises(DistampError, match="example 7 holds NaN"):
        optimizer.require_progress()


def compiled_mlp():
    model = MLP()
    distamp.compile(model, keras.optimizers.Adam(0.01), loss=LOSS)
    return model


@pytest.mark.parametrize("form", ["model.keras", "model.weights.h5"])
def test_a_saved_model_goes_on_with_its_optimizer_and_shared_logs(cluster, shared_path, form):
    batches = distamp.shard((X, Y), 4, shuffle=False)
    unbroken = compiled_mlp()
    unbroken.fit(batches, verbose=0)
    cluster.on_rank_0(lambda: (unbroken.save if form.endswith("keras") else unbroken.save_weights)(shared_path / form))
    loaded = keras.models.load_model(shared_path / form) if form.endswith("keras") else compiled_mlp()
    if not form.endswith("keras") and cluster.rank == 0:
        loaded.load_weights(shared_path / form)
    histories = [model.fit(batches, validation_data=batches, verbose=0).history for model in (unbroken, loaded)]
    assert histories[0] == histories[1] and bits_of(loaded.weights) == bits_of(unbroken.weights)


@pytest.mark.parametrize("to_all", [False, True])
def test_callbacks_that_write_files_act_once(cluster, shared_path, to_all):
    epochs = []

    def begin(epoch, logs):
        epochs.append(epoch)
        if epochs == [0, 1, 2]:
            raise InterruptedError

    def fit():
        writers = [
            keras.callbacks.BackupAndRestore(str(shared_path / "backup")),
            keras.callbacks.ModelCheckpoint(shared_path / "best.keras", "loss", save_best_only=True),
            keras.callbacks.CSVLogger(shared_path / "log.csv", append=True),
            keras.callbacks.TensorBoard(str(shared_path / "board")),
        ]
        callbacks = [
            *(writers if to_all or cluster.rank == 0 else []),
            keras.callbacks.LambdaCallback(on_epoch_begin=begin),
        ]
        model = compiled_mlp()
        model.fit(X, Y, batch_size=4, epochs=4, callbacks=callbacks, verbose=0)
        return model

    with pytest.raises(InterruptedError):
        fit()
    resumed, unbroken = fit(), compiled_mlp()
    unbroken.fit(X, Y, batch_size=4, epochs=4, verbose=0)
    assert epochs == [0, 1, 2, 2, 3] and bits_of(resumed.weights) == bits_of(unbroken.weights)
    assert [row["epoch"] for row in csv.DictReader((shared_path / "log.csv").open())] == list("0123")
    assert bits_of(keras.models.load_model(shared_path / "best.keras").weights) == bits_of(unbroken.weights)
    writers = {path.name.split(".")[-3] for path in shared_path.glob("board/train/events*")}  # their process ids
    assert len(writers) == 1


def test_a_callback_of_rank_0_alone_can_stop_early_and_restore(cluster):
    model = compiled_mlp()
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)
    history = model.fit(X, Y, batch_size=4, epochs=9, callbacks=[] if cluster.rank else [stopping], verbose=0).history
    assert len(history["loss"]) == 2 and is_same_everywhere(cluster, model.weights)


def test_the_average_that_fit_ends_with_has_averaged_statistics(cluster):
    model, seen = user_code.normed_mlp(), []
    distamp.compile(model, keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), loss=LOSS)
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(model.layers[1].moving_mean.numpy())
    )
    model.fit(X, Y, batch_size=4, callbacks=[watch], verbose=0)
    np.testing.assert_allclose(model.layers[1].moving_mean, np.average(seen, 0, [1, 1, 2, 4]), atol=1e-6)


class TwoPlayers(keras.Model):
    """In the manner of the GANs and diffusion models that people write: two optimizers, and an EMA copy."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.copy = MLP(), MLP(), MLP()
        self.tracker = keras.metrics.Mean(name="first_loss")

    def compile(self, first_optimizer, second_optimizer):
        super().compile()
        self.first_optimizer, self.second_optimizer = first_optimizer, second_optimizer

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            first_loss = cross_entropy(ignore_class=0)(y, self.first(x))
        self.first_optimizer.apply(
            tape.gradient(first_loss, self.first.trainable_weights), self.first.trainable_weights
        )
        with tf.GradientTape() as tape:
            gap = tf.reduce_mean(tf.square(self.second(x) - self.first(x) + 1))
        gradients = tape.gradient(gap, self.second.trainable_weights)
        self.second_optimizer.apply_gradients(zip(gradients, self.second.trainable_weights, strict=True))
        for weight, average in zip(self.first.weights, self.copy.weights, strict=True):
            average.assign(0.5 * average + 0.5 * weight)
        self.tracker.update_state(first_loss, sample_weight=tf.shape(x)[0])
        return {"first_loss": self.tracker.result(), "gap": gap}

    def test_step(self, data):
        self.tracker.update_state(LOSS(data[1], self.copy(data[0])), sample_weight=tf.shape(data[0])[0])
        return {"first_loss": self.tracker.result()}


@pytest.mark.parametrize("eager", [False, True])
def test_a_model_with_its_own_train_step(cluster, eager):
    ours, plain = TwoPlayers(), TwoPlayers()
    distamp.compile(ours, first_optimizer=keras.optimizers.Adam(0.05), second_optimizer=keras.optimizers.SGD(0.1))
    plain.compile(keras.optimizers.Adam(0.05), keras.optimizers.SGD(0.1))
    ours.run_eagerly = eager
    found, expected = (
        model.fit(X[:43], Y[:43], batch_size=size, epochs=2, validation_data=(X, Y), shuffle=False, verbose=0).history
        for model, size in ((ours, 4), (plain, 12))
    )
    assert found == {key: pytest.approx(values, rel=1e-4) for key, values in expected.items()}
    assert_same_weights(ours, plain, 1e-4)
