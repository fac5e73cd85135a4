"""Under XLA, a backward pass in stages gives the updates of one process that runs stock Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distamp
from distamp.models.gpt import gpt
from distamp.step import buckets, train_step

RANKS = [3]
IS_SLOW = True
BATCH, STEPS, RATE = 12, 3, 0.1


def residual():
    inputs = keras.Input((6, 6, 2))
    x = layers.Conv2D(4, 3, padding="same")(inputs)
    for _ in range(2):
        x = layers.ReLU()(x + layers.LayerNormalization()(layers.Conv2D(4, 3, padding="same")(x)))
    return keras.Model(inputs, layers.Dense(5)(layers.Flatten()(layers.MaxPooling2D()(x))))


def recurrent():
    """The lists of its loop cannot pass from one stage to another."""
    stack = [layers.Dense(12), layers.GRU(6), layers.Dense(24, "tanh"), layers.Dense(5)]
    return keras.Sequential([keras.Input((4, 12)), *stack])


class HeadFirst(keras.Model):
    """Its weights are not in the order of their use, and it calls a function and takes a branch."""

    input_shape = (None, 12)

    def __init__(self):
        super().__init__()
        self.head, self.first, self.second = layers.Dense(5), layers.Dense(24), layers.Dense(24)
        self.squash = tf.function(tf.tanh)

    def call(self, x):
        x = self.second(self.squash(self.first(x)))
        return self.head(tf.cond(tf.reduce_max(x) < 1e6, lambda: tf.sin(x), lambda: x))


MODELS = {"residual": residual, "recurrent": recurrent, "head first": HeadFirst, "gpt": lambda: gpt((6,), 5, 1, 8, 2)}


def loss_of(model, x, y):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True)))


def programs_before_the_exchange(graph):
    exchange = next(i for i, op in enumerate(graph.get_operations()) if "bucket" in op.name)
    return sum("PartitionedCall" in op.type for op in graph.get_operations()[:exchange])


@pytest.mark.parametrize(
    ("name", "accumulate", "has_stages"),
    [("residual", 1, True), ("residual", 2, True), ("gpt", 1, True), ("recurrent", 1, False), ("head first", 1, False)],
)
def test_the_updates_are_those_of_one_process(cluster, monkeypatch, name, accumulate, has_stages):
    monkeypatch.setattr(buckets.Buckets.__init__, "__defaults__", (200,))
    keras.utils.set_random_seed(0)
    model, alone, random = MODELS[name](), MODELS[name](), np.random.RandomState(0)
    shape = (STEPS, BATCH, *model.input_shape[1:])
    inputs = random.randint(5, size=shape) if name == "gpt" else np.float32(random.randn(*shape))
    targets = random.randint(5, size=shape if name == "gpt" else shape[:2])
    model(inputs[0]), alone(inputs[0])
    start = model.get_weights()
    alone.set_weights(start)

    optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(RATE), accumulate=accumulate)
    step = distamp.TrainStep(model, optimizer, lambda batch: loss_of(model, *batch), xla=True)
    for x, y in zip(inputs, targets, strict=True):
        for rows in np.arange(BATCH).reshape(cluster.size, accumulate, -1)[cluster.rank]:
            step((x[rows], y[rows]))
        with tf.GradientTape() as tape:
            loss = loss_of(alone, x, y)
        for weight, gradient in zip(alone.weights, tape.gradient(loss, alone.weights), strict=True):
            weight.assign_sub(RATE * tf.convert_to_tensor(gradient))

    found, expected, start = (
        np.concatenate([each.ravel() for each in weights])
        for weights in (model.get_weights(), alone.get_weights(), start)
    )
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected - start)
    assert len(set(cluster.gather(found.tobytes().hex()))) == 1
    last = (tf.constant(x[rows]), tf.constant(y[rows])), step._numbers[0]
    graph = step.graph if accumulate == 1 else step._update_from_sums(step._sent).trace(*last).graph
    assert programs_before_the_exchange(graph) > 2 or not has_stages


def test_batch_norm_dropout_and_a_skip_are_as_in_one_program(cluster, monkeypatch):
    monkeypatch.setattr(buckets.Buckets.__init__, "__defaults__", (200,))
    inputs = np.float32(np.random.RandomState(cluster.rank).randn(STEPS, 8, 12))

    def trained():
        keras.utils.set_random_seed(0)
        blocks = ([layers.Dense(12), layers.BatchNormalization(), layers.Dropout(0.3)] for _ in range(3))
        model = keras.Sequential([keras.Input((12,)), *(layer for block in blocks for layer in block)])
        optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(RATE, momentum=0.9))
        step = distamp.TrainStep(model, optimizer, lambda x: loss_of(model, x, tf.range(8)) * x[0, 0] ** 2, xla=True)
        for number, x in enumerate(inputs):
            step(x * 1e30 if (number, cluster.rank) == (1, 1) else x)
        assert optimizer.skipped_steps.numpy() == 1
        return np.concatenate([each.ravel() for each in model.get_weights()]), programs_before_the_exchange(step.graph)

    in_stages, programs = trained()
    monkeypatch.setattr(train_step, "in_stages", lambda send, batch: tf.function(send, jit_compile=True)(batch))
    at_once, one = trained()
    assert programs > one == 1
    np.testing.assert_allclose(in_stages, at_once, atol=1e-5)
