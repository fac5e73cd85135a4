"""What overflows on one rank is skipped on all, and what is merely large or small gets through."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import distamp
import user_code
from comparing import bits_of, is_same_everywhere
from distamp.step import loss_scale

RANKS = [3]


@tf.custom_gradient
def with_gradient_times(x, factor):
    return tf.identity(x), lambda upstream: (upstream * tf.cast(factor, upstream.dtype), None)


@pytest.mark.parametrize(
    ("mode", "xla", "accumulate"), [("fp16", False, 1), ("fp16", True, 1), ("fp32", False, 2), ("fp16", True, 2)]
)
def test_an_inf_on_one_rank_changes_nothing_anywhere(cluster, mode, xla, accumulate):
    distamp.set_precision(mode)
    model = user_code.different_on_each_rank((6, 6, 1), 3)
    inner = keras.optimizers.Adam(0.01, weight_decay=0.1, use_ema=True, global_clipnorm=1.0)
    optimizer = distamp.DistributedOptimizer(
        inner, loss_scale=128 if accumulate == 2 else "dynamic", accumulate=accumulate
    )

    def loss(batch):
        x, gradient_factor, added_loss = batch
        outputs = with_gradient_times(model(x, training=True), gradient_factor)
        return tf.reduce_mean(tf.square(tf.cast(outputs, tf.float32))) / 100 + added_loss

    step = distamp.TrainStep(model, optimizer, loss, xla=xla)
    x = np.random.RandomState(cluster.rank).rand(4, 6, 6, 1)
    clean = (x, 1.0, 0.0)

    def update(first_micro_batch=clean):
        batches = [first_micro_batch if cluster.rank == cluster.size - 1 else clean] + [clean] * (accumulate - 1)
        for batch in batches:
            step(tuple(tf.constant(part, tf.float32) for part in batch))

    state = [*model.weights, *inner.variables]
    update()
    faults = {
        "forward pass": (x * np.inf, 1.0, 0.0),
        "gradient": (x, np.inf, 0.0),
        "gradient whose square overflows": (x, 1e25, 0.0),
        "loss alone": (x, 1.0, np.nan),
    }
    for count, (where, fault) in enumerate(faults.items(), start=1):
        before, statistics, scale = bits_of(state), bits_of(model.layers[2].weights[2:]), optimizer.loss_scale.numpy()
        update(fault)
        assert bits_of(state) == before, where
        assert optimizer.skipped_steps.numpy() == count
        assert optimizer.loss_scale.numpy() == (128 if accumulate == 2 else scale / 2)
        update()
        assert optimizer.skipped_steps.numpy() == count
        assert bits_of(state) != before and bits_of(model.layers[2].weights[2:]) != statistics
    assert all(np.isfinite(variable.numpy()).all() for variable in state)
    assert is_same_everywhere(cluster, state)
    assert (optimizer.iterations.numpy(), inner.iterations.numpy()) == (9, 5)


def applier(optimizer, variable):
    """A user's own step, whose true gradient is the value it is called with."""

    @tf.function
    def apply(gradient):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(variable * gradient))
        optimizer.apply_gradients([(tape.gradient(loss, variable), variable)])

    return lambda gradient: apply(tf.constant(gradient, tf.float32))


@pytest.mark.parametrize(("scale", "gradient"), [(4e4, 1.0), ("dynamic", 1e-8)])
def test_the_ends_of_the_fp16_range_survive_the_wire(scale, gradient):
    variable = keras.Variable(np.zeros(5, np.float32))
    optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(1.0), loss_scale=scale, wire="fp16")
    applier(optimizer, variable)(gradient)
    np.testing.assert_allclose(variable.numpy(), -gradient, rtol=2e-3)


def test_the_scale_stays_within_its_bounds_and_a_lasting_nan_is_reported(monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    variable = keras.Variable(np.zeros(1, np.float32))
    optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(1.0), wire="fp16")
    apply, scales = applier(optimizer, variable), []
    for gradient in [0.0] * 22 + [np.nan] * 30:
        apply(gradient)
        scales.append(np.log2(optimizer.loss_scale.numpy()))
    assert scales[:22] == [min(15 + clean // 2, 24) for clean in range(1, 23)]
    assert scales[22:] == [max(24 - skips, 0) for skips in range(1, 31)]
    optimizer.require_progress()
    for _ in range(14):
        apply(np.nan)
    with pytest.raises(distamp.DistampError, match="NaN or inf in each of the last 20 steps"):
        optimizer.require_progress()
    assert variable.numpy() == 0


def test_a_skipped_step_advances_the_schedule():
    variable = keras.Variable(np.zeros(1, np.float32))
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([0, 1], [1.0, 10.0, 100.0])
    apply = applier(distamp.DistributedOptimizer(keras.optimizers.SGD(rates)), variable)
    for gradient in (1.0, np.inf, 1.0):
        apply(gradient)
    assert variable.numpy() == pytest.approx(-101)
