"""distamp under `model.fit` and in a user's own loop."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import distamp
import reference
import user_code
from comparing import bits_of, is_same_everywhere, values_of

RANKS = [3]
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def images(count=50):
    random = np.random.RandomState(0)
    return random.rand(count, 6, 6, 1).astype(np.float32), random.randint(3, size=count)


@pytest.mark.parametrize(
    ("mode", "options", "accumulate"),
    [
        ("fp32", {}, 1),
        ("fp32", {"run_eagerly": True}, 1),
        ("fp32", {"jit_compile": True, "steps_per_execution": 2}, 2),
        ("fp16", {"jit_compile": True}, 1),
    ],
)
def test_fit_gives_the_weights_and_logs_of_one_float64_process(cluster, mode, options, accumulate):
    distamp.set_precision(mode)
    (x, y), test = reference.examples(101), reference.examples(50, seed=2)  # the last batch is short and uneven
    model = user_code.reference_mlp()
    optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.9), accumulate=accumulate)
    distamp.compile(model, optimizer, loss=LOSS, metrics=["accuracy"], **options)
    batch_logs = []
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: batch_logs.append(float(logs["loss"])))
    history = model.fit(
        distamp.shard((x, y), 24 // cluster.size // accumulate, shuffle=False),
        validation_data=distamp.shard(tf.data.Dataset.from_tensor_slices(test), 4),
        epochs=2,
        callbacks=[watch],
        verbose=0,
    ).history

    batches = [(x[start : start + 24], y[start : start + 24]) for start in range(0, 101, 24)] * 2
    weights, losses = reference.train(batches, [0.1] * 10)
    tolerance = 1e-5 if mode == "fp32" else 5e-3
    assert reference.relative_error(model.get_weights(), weights[-1]) < tolerance
    assert history["loss"][1] == pytest.approx(np.average(losses[5:], weights=[24] * 4 + [5]), rel=tolerance)
    scores = reference.scores(weights[-1], *test)
    assert (history["val_loss"][1], history["val_accuracy"][1]) == pytest.approx(scores, rel=tolerance)
    assert model.evaluate(distamp.shard(test, 7), verbose=0) == pytest.approx(scores, rel=tolerance)
    assert all(other == [history, batch_logs] for other in cluster.gather([history, batch_logs]))


@pytest.mark.parametrize(
    ("interface", "mode"), [("distamp", "fp16"), ("keras", "fp32"), ("loop", "fp32"), ("eager", "fp32")]
)
def test_ranks_that_start_apart_end_identical(cluster, interface, mode):
    distamp.set_precision(mode)
    model = user_code.different_on_each_rank((6, 6, 1), 3)
    assert not is_same_everywhere(cluster, model.weights)
    start = bits_of(model.trainable_weights)
    x, y = images()
    x[7] = np.inf  # on one rank
    optimizer = distamp.DistributedOptimizer(keras.optimizers.Adam(0.01))
    batches = distamp.shard((x, y), 4)

    def own_step(x, y):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(LOSS(y, model(x, training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    if interface in ("loop", "eager"):
        step = tf.function(own_step) if interface == "loop" else own_step
        for batch in batches:
            step(*batch)
    else:
        (model.compile if interface == "keras" else lambda *a, **k: distamp.compile(model, *a, **k))(
            optimizer, loss=LOSS
        )
        model.fit(batches, verbose=0)
    assert is_same_everywhere(cluster, [*model.weights, *optimizer.variables])
    assert 1 <= optimizer.skipped_steps.numpy() < optimizer.iterations.numpy()
    assert bits_of(model.trainable_weights) != start
    assert all(np.isfinite(value).all() for value in values_of(model.weights))


@pytest.mark.parametrize("mode", ["fp32", "fp16"])
def test_plain_compile_averages_and_accumulates(cluster, mode):
    distamp.set_precision(mode)
    x, y = reference.examples(96)
    model = user_code.reference_mlp()
    model.compile(
        distamp.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=2)), loss=LOSS
    )
    model.fit(distamp.shard((x, y), 12 // cluster.size, shuffle=False), verbose=0)
    weights, _ = reference.train(list(zip(np.split(x, 4), np.split(y, 4), strict=True)), [0.1] * 4)
    assert reference.relative_error(model.get_weights(), weights[-1]) < (1e-5 if mode == "fp32" else 5e-3)
    assert model.optimizer.loss_scale.numpy() == (1 if mode == "fp32" else 2**15)


def test_all_ranks_follow_the_learning_rate_of_rank_0(cluster):
    variable = keras.Variable([0.0])
    optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(1.0))
    apply = tf.function(lambda: optimizer.apply([tf.constant([cluster.rank + 1.0])], [variable]))
    apply()
    optimizer.learning_rate = 0.5 + cluster.rank
    apply()
    assert variable.numpy() == pytest.approx(-1.5 * (cluster.size + 1) / 2)


def test_sparse_gradients_with_repeated_rows_equal_dense_ones(cluster):
    results = []
    for densify in (lambda gradient: gradient, tf.convert_to_tensor):
        table, unused = keras.Variable(np.ones((4, 2), np.float32)), keras.Variable([1.0])
        optimizer = distamp.DistributedOptimizer(keras.optimizers.Adam(0.1, epsilon=1.0, weight_decay=0.5))
        rows = tf.IndexedSlices(tf.ones((3, 2)), tf.constant([1, 1, cluster.rank]), tf.constant([4, 2]))
        optimizer.apply([densify(rows), None], [table, unused])
        results.append(bits_of([table]))
        assert table.numpy()[1, 0] < table.numpy()[3, 0] and unused.numpy() == 1
    assert results[0] == results[1]


def test_rank_0_alone_may_evaluate_save_and_load(cluster, tmp_path):
    x, y = reference.examples(48)
    plan = distamp.plan(examples=48, learning_rate=0.01, per_rank=8, reference_batch=8, scaling="sqrt")
    assert plan.learning_rate == pytest.approx(0.01 * cluster.size**0.5)
    model = keras.Sequential([keras.layers.Dense(3)])  # not built yet
    optimizer = distamp.DistributedOptimizer(keras.optimizers.Adam(distamp.schedule(plan)), loss_scale="dynamic")
    distamp.compile(model, optimizer, loss=LOSS)
    model.fit(distamp.shard((x, y), 8), verbose=0, class_weight={0: 1.0, 1: 2.0, 2: 1.0})
    model.train_on_batch(x[:8], y[:8])
    if cluster.rank == 0:
        loss = model.evaluate(x, y, verbose=0)
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        assert bits_of(loaded.optimizer.variables) == bits_of(optimizer.variables)
        assert loaded.evaluate(x, y, verbose=0) == pytest.approx(loss)
        model.set_weights([weight + 1 for weight in model.get_weights()])
    model.fit(distamp.shard((x, y), 8), verbose=0)
    assert is_same_everywhere(cluster, model.weights)

    model.compile("sgd", loss=LOSS)  # and distamp is gone
    model.fit(x[cluster.rank :], y[cluster.rank :], verbose=0)
    assert not is_same_everywhere(cluster, model.weights)


@pytest.mark.parametrize("count", [3, 24, 25, 26, 101])
@pytest.mark.parametrize("form", ["arrays", "dataset of unknown length", "transformed"])
def test_shards_are_disjoint_complete_and_equally_long(cluster, count, form):
    data = np.arange(count)
    if form == "dataset of unknown length":
        data = tf.data.Dataset.from_tensor_slices(data).filter(lambda _: True)
    batches = distamp.shard(data, 4, transform=tf.identity if form == "transformed" else None)
    for _ in range(2):
        shards = cluster.gather([batch.numpy().tolist() for batch in batches])
        assert {len(shard) for shard in shards} == {len(batches)}
        assert sorted(index for shard in shards for batch in shard for index in batch) == list(range(count))


def test_data_that_each_rank_has_shuffled_its_own_way_is_refused(cluster):
    with pytest.raises(distamp.DistampError, match="another data set or order"):
        distamp.shard(tf.data.Dataset.range(100).shuffle(100, seed=cluster.rank), 4)


def test_ranks_with_different_models_are_refused(cluster):
    with pytest.raises(distamp.DistampError, match="rank 1 has another model"):
        distamp.DistributedOptimizer(keras.optimizers.SGD()).build([keras.Variable(np.zeros(cluster.rank + 1, "f"))])


def test_what_the_bare_optimizer_cannot_make_right_is_refused():
    def fit(model, data, jit_compile=False):
        optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD())

        @tf.function(jit_compile=jit_compile)
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(LOSS(y, model(x, training=True)))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        model(data[0])
        step(*data)

    with pytest.raises(distamp.DistampError, match=r"XLA cannot .* distamp\.TrainStep"):
        fit(user_code.reference_mlp(), reference.examples(8), jit_compile=True)
    with pytest.raises(distamp.DistampError, match='loss_scale="dynamic"'):
        fit(keras.Sequential([keras.layers.Dense(3, dtype="mixed_float16")]), reference.examples(8))
    with pytest.raises(distamp.DistampError, match="master weights must be float32"):
        fit(keras.Sequential([keras.layers.Dense(3, dtype="float16")]), reference.examples(8))
    with pytest.raises(distamp.DistampError, match=r"optimizer\.scale_loss"):
        distamp.DistributedOptimizer(keras.optimizers.SGD(), wire="fp16").apply([tf.ones(1)], [keras.Variable([0.0])])
    with pytest.raises(distamp.DistampError, match="synchronized=True"):
        fit(keras.Sequential([keras.layers.BatchNormalization(synchronized=True)]), reference.examples(8))
    distamp.set_precision("fp16")
    with pytest.raises(distamp.DistampError, match=r"statistics of batch_norm.*distamp\.TrainStep"):
        fit(user_code.different_on_each_rank((6, 6, 1), 3), images())
