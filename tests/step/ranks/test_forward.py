"""What a loss does besides giving a gradient: its random draws, its state, and its mistakes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import distamp
import reference
import user_code
from comparing import is_same_everywhere, values_of
from distamp import DistampError

RANKS = [3]
IS_SLOW = True


def sgd(**options):
    return distamp.DistributedOptimizer(keras.optimizers.SGD(0.1), **options)


def mine(cluster, array):
    return np.asarray(array)[cluster.rank :: cluster.size]


@pytest.mark.parametrize(("xla", "accumulate"), [(False, 2), (True, 1)])
def test_every_draw_differs_by_rank_and_step_and_follows_from_the_step(cluster, xla, accumulate):
    keras.utils.set_random_seed(1)
    seeded, generator, dropout = keras.random.SeedGenerator(7), tf.random.Generator.from_seed(3), layers.Dropout(0.5)
    twins, helper = [keras.random.SeedGenerator(5) for _ in range(2)], tf.function(lambda: tf.random.normal(()))

    def in_a_loop():
        drawn = tf.map_fn(lambda _: tf.random.uniform(()), tf.zeros(2))
        return drawn[0] - drawn[1] + drawn[0] * tf.cast(drawn[0] != drawn[1], tf.float32)

    draws = {
        "dropout": lambda: tf.reduce_sum(dropout(tf.sqrt(tf.range(64.0)), training=True)),
        "nn.dropout": lambda: tf.reduce_sum(tf.nn.dropout(tf.sqrt(tf.range(64.0)), 0.5)),
        "seed generator": lambda: keras.random.normal((), seed=seeded),
        "keras": lambda: keras.random.uniform(()),
        "tf": lambda: tf.random.normal(()),
        "tf with a seed": lambda: tf.random.truncated_normal((), seed=4),
        "integers": lambda: tf.random.uniform((), 0, 2**22, tf.int32),
        "shuffle": lambda: tf.reduce_sum(tf.random.shuffle(tf.range(30.0)) * tf.sqrt(tf.range(30.0))),
        "generator": lambda: generator.normal(()),
        "helper": helper,
        "helper again": helper,
        "loop": in_a_loop,
    }
    weight = keras.Variable(0.0)

    def loss(x):
        gap = keras.random.normal((), seed=twins[0]) - keras.random.normal((), seed=twins[1])
        own = tf.one_hot(cluster.rank, cluster.size)
        values = {name: tf.cast(draw(), tf.float32) for name, draw in draws.items()}
        return weight * x[0], {"gap": gap} | {
            f"{name} {r}": value * own[r] for name, value in values.items() for r in range(cluster.size)
        }

    def updates(optimizer, count):
        step = distamp.TrainStep(weight, optimizer, loss, xla=xla)
        return [dict(logs) for _ in range(count * accumulate) if (logs := step(tf.zeros(2)))]

    drawn = updates(sgd(accumulate=accumulate), 3)
    assert {logs["gap"] for logs in drawn} == {0}  # two generators with one seed stay in step
    values = [value for logs in drawn for name, value in logs.items() if name not in ("loss", "gap")]
    assert len(set(values)) == len(values) == 3 * cluster.size * len(draws)
    resumed = sgd(accumulate=accumulate)
    resumed.iterations.assign(2)
    assert updates(resumed, 1) == drawn[2:]


def test_draws_in_a_loop_of_ones_own_differ_by_rank(cluster):
    keras.utils.set_random_seed(1)
    seeds, generator = keras.random.SeedGenerator(7), tf.random.Generator.from_seed(3)
    sgd().build([keras.Variable(0.0)])
    draws = [keras.random.normal((), seed=seeds), keras.random.normal(()), tf.random.normal(()), generator.normal(())]
    draws.append(tf.function(lambda: tf.random.uniform(()))())
    assert len(set(np.ravel(cluster.gather(list(map(float, draws)))))) == cluster.size * len(draws)


class Keeper(keras.Layer):
    def build(self, shape):
        def kept(name, shape=(), start=0.0, **options):
            return self.add_weight(shape, keras.initializers.Constant(start), trainable=False, name=name, **options)

        self.total, self.seen, self.calls = kept("total"), kept("seen", dtype="int64"), kept("calls", dtype="int64")
        self.high, self.low = kept("high", shape[1:], -np.inf), kept("low", start=np.inf)
        self.centre, self.counts = kept("centre", shape[1:]), kept("counts", (2,))

    def call(self, x, training=False):
        if training:
            self.total.assign_add(ops.sum(x))
            self.seen.assign_add(ops.cast(ops.shape(x)[0], "int64"))
            self.calls.assign_add(1)
            self.high.assign(ops.maximum(self.high, ops.max(x, axis=0)))
            self.low.assign(ops.minimum(ops.min(x), self.low))
            self.centre.assign(0.5 * self.centre + 0.5 * ops.mean(x, axis=0))
            self.counts.assign(
                tf.tensor_scatter_nd_add(self.counts, tf.cast(x[:, :1] > 0, tf.int64), tf.ones_like(x[:, 0]))
            )
        return x


@pytest.mark.parametrize("how", ["step", "xla", "eager", "accumulated", "own loop"])
def test_counters_extremes_and_moving_averages_are_those_of_one_process(cluster, how):
    x = reference.examples(24)[0]
    ours, plain = (keras.Sequential([keras.Input(x.shape[1:]), Keeper(), layers.Dense(1)]) for _ in range(2))
    optimizer = sgd(accumulate=2 if how == "accumulated" else 1)

    def loss(x):
        return tf.reduce_mean(ours(x, training=True))

    @tf.function
    def own_step(x):
        with tf.GradientTape() as tape:
            scaled = optimizer.scale_loss(loss(x))
        optimizer.apply(tape.gradient(scaled, ours.trainable_weights), ours.trainable_weights)

    step = (
        own_step
        if how == "own loop"
        else distamp.TrainStep(ours, optimizer, loss, xla=how == "xla", eager=how == "eager")
    )
    for batch in np.split(x, 2):
        plain(batch, training=True)
        for part in np.split(mine(cluster, batch), optimizer.accumulate):
            step(part)
    for found, expected in zip(ours.non_trainable_weights, plain.non_trainable_weights, strict=True):
        if not (how == "accumulated" and found.name == "centre"):  # like batch norm, it sees each micro-batch
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=found.name)
    assert is_same_everywhere(cluster, ours.weights)


@pytest.mark.parametrize("aggregation", ["none", "only_first_replica"])
def test_a_queue_is_refused_unless_it_says_how_to_merge(cluster, aggregation):
    class Queue(keras.Layer):
        def build(self, shape):
            self.queue = self.add_weight((4, 1), "zeros", trainable=False, name="queue", aggregation=aggregation)

        def call(self, x):
            self.queue.assign(ops.concatenate([x, self.queue[:-2]]))
            return x

    model = keras.Sequential([keras.Input((1,)), Queue(), layers.Dense(1)])
    step = distamp.TrainStep(model, sgd(), lambda x: tf.reduce_mean(model(x)))
    if aggregation == "none":
        with pytest.raises(DistampError, match=r"queue, in a way that cannot be merged"):
            step(tf.ones((2, 1)))
    else:
        step(tf.fill((2, 1), cluster.rank + 1.0))
        assert model.layers[0].queue.numpy().ravel().tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_gradient_that_only_some_ranks_have_stays_with_its_variable(cluster, is_traced):
    variables = [keras.Variable([1.0, 1.0]) for _ in range(3)]
    optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(1.0, weight_decay=0.5))
    gradients = [tf.ones(2) * 3 if index == min(cluster.rank, 1) else None for index in range(3)]
    (tf.function if is_traced else lambda function: function)(lambda: optimizer.apply(gradients, variables))()
    assert [value[0] for value in values_of(variables)] == pytest.approx([0.5 - 1, 0.5 - 2, 1])


def test_layers_can_be_frozen_and_unfrozen_between_steps(cluster):
    x, y = reference.examples(12)
    ours, plain = user_code.reference_mlp(), user_code.reference_mlp()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    stock, everything = keras.optimizers.Adam(0.1), plain.trainable_weights
    stock.build(everything)
    ours.layers[0].trainable = False
    step = distamp.TrainStep(
        ours, distamp.DistributedOptimizer(keras.optimizers.Adam(0.1)), lambda b: loss(b[1], ours(b[0]))
    )
    for flags in [(False, True), (True, True), (True, False), (True, False)]:
        for model in (ours, plain):
            model.layers[0].trainable, model.layers[1].trainable = flags
        step((mine(cluster, x), mine(cluster, y)))
        with tf.GradientTape() as tape:
            value = loss(y, plain(x))
        stock.apply(tape.gradient(value, plain.trainable_weights), plain.trainable_weights)
    assert reference.relative_error(ours.get_weights(), plain.get_weights()) < 1e-4


def test_a_loss_may_branch_on_a_tensor_and_log_any_scalar(cluster):
    weight = keras.Variable(1.0)

    def loss(x):
        if tf.reduce_sum(x) > 0:  # noqa: SIM108
            value = weight * 3
        else:
            value = weight * 0
        return value, {"largest": tf.reduce_max(x), "each": x}

    logs = distamp.TrainStep(weight, sgd(), loss)(tf.constant([0.0, cluster.rank]))
    assert dict(logs) == pytest.approx({"loss": 2, "largest": 1, "each": 0.5}) and weight.numpy() == pytest.approx(0.8)
    with pytest.raises(DistampError, match=r"logs confusion with shape \(2, 2\)"):
        distamp.TrainStep(weight, sgd(), lambda x: (weight * 1, {"confusion": tf.eye(2)}))(tf.ones(2))


def by_hand(x):
    return ops.exp(x) / ops.sum(ops.exp(x), axis=-1, keepdims=True)


@pytest.mark.parametrize(
    "ending",
    [
        lambda: [layers.Softmax(), layers.Rescaling(1.0, dtype="float32")],
        lambda: [layers.Lambda(by_hand)],
        lambda: [layers.Reshape((1, 3)), layers.Softmax(), layers.Flatten()],
    ],
)
def test_a_last_softmax_is_found_by_its_values(ending):
    model = keras.Sequential([user_code.reference_mlp(), *ending()])
    distamp.compile(model, "sgd", loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with pytest.raises(DistampError, match="remove its last softmax"):
        model.fit(*reference.examples(12), batch_size=2, verbose=0)


@pytest.mark.parametrize("error", [lambda a, b: a - b, tf.math.squared_difference, lambda a, b: tf.abs(b - a)])
def test_outputs_that_broadcast_against_their_targets_are_refused(error):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    step = distamp.TrainStep(model, sgd(), lambda batch: tf.reduce_mean(error(model(batch[0]), batch[1])))
    with pytest.raises(DistampError, match="pairs each output with every example's target"):
        step((tf.ones((4, 2)), tf.ones(4)))


@pytest.mark.parametrize(("mode", "ids", "is_safe"), [("bf16", 300, False), ("fp16", 300, True), ("fp16", 5000, False)])
def test_ids_that_a_cast_would_round_are_refused(mode, ids, is_safe):
    distamp.set_precision(mode)
    model = keras.Sequential([keras.Input((1, 2)), layers.Reshape((2,)), layers.Embedding(ids, 2)])
    step = distamp.TrainStep(model, sgd(), lambda x: tf.reduce_mean(tf.cast(model(x), tf.float32)))
    if is_safe:
        assert step(np.full((2, 1, 2), ids - 1)).was_applied
    else:
        with pytest.raises(DistampError, match=r"ids pass through b?float16"):
            step(np.full((2, 1, 2), ids - 1))


def test_a_masked_loss_in_a_step_of_ones_own_is_refused():
    model, optimizer = user_code.reference_mlp(), sgd()
    x, y = reference.examples(4)
    with tf.GradientTape() as tape:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)(y, model(x))
    with pytest.raises(DistampError, match=r"whose divisor is not that of the global batch.*TrainStep"):
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
