"""Each fast path against the plain one, and the models."""

import contextlib
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from distamp.internals.fused_layers import fused_layers
from distamp.internals.kernels import use_fused_kernel
from distamp.models import BUILT_INS
from distamp.step import optimizers

RANDOM = np.random.RandomState(0)


def norm(**options):
    return partial(layers.BatchNormalization, momentum=0.5, gamma_initializer=keras.initializers.Constant(2), **options)


@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (norm(), 1e-4),
        (norm(center=False, scale=False), 1e-4),
        (norm(axis=1), 0),
        (norm(trainable=False), 0),
        (norm(dtype="mixed_float16"), 1e-2),
        (norm(dtype="mixed_bfloat16"), 5e-2),
    ],
)
def test_a_fused_layer_equals_the_stock_one(make, tolerance):
    """A tolerance of 0 is for a layer that keeps its own code."""
    x = tf.constant(RANDOM.randn(2, 3, 3, 4) * 2 + 1, tf.float32)

    def results(fuse):
        keras.utils.set_random_seed(0)
        layer = make()
        upstream = tf.constant(np.random.randn(*layer(x).shape), tf.float32)

        @tf.function
        def step(x):
            with tf.GradientTape() as tape, fused_layers([layer] * fuse, on_gpu=True):
                tape.watch(x)
                y = tf.cast(layer(x, training=True), tf.float32)
            return [y, *tape.gradient(y, [x, *layer.trainable_weights], upstream)]

        found = [*step(x), *layer.get_weights()]
        assert "call" not in vars(layer)
        return found, [op.type for op in step.get_concrete_function(x).graph.get_operations()]

    (fused, fused_ops), (stock, stock_ops) = results(True), results(False)
    assert (fused_ops != stock_ops) == bool(tolerance)
    for ours, theirs in zip(fused, stock, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("along", ["inputs", "weights"])
def test_a_fused_layer_has_the_forward_mode_derivative_of_the_stock_one(along):
    x, layer = tf.constant(RANDOM.randn(2, 3, 3, 4), tf.float32), norm()()
    layer(x)

    def derivative(x, fused):
        primal = x if along == "inputs" else layer.trainable_weights[0].value
        with fused_layers(fused, on_gpu=True), tf.autodiff.ForwardAccumulator(primal, tf.sin(3 * primal)) as forward:
            y = layer(x, training=True)
        return forward.jvp(y)

    found, expected = (tf.function(partial(derivative, fused=fused))(x) for fused in ([layer], []))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert np.abs(expected).max() > 0.01


@pytest.mark.parametrize("dtype", [tf.uint8, tf.int32, tf.float64])
def test_a_fused_layer_takes_the_types_that_the_stock_one_takes(dtype):
    x, layer = tf.cast(RANDOM.randint(256, size=(2, 3, 3, 4)), dtype), norm()()
    try:
        expected = layer(x, training=True)
    except TypeError, ValueError, tf.errors.InvalidArgumentError:
        expected = None
    with (
        fused_layers([layer], on_gpu=True),
        contextlib.nullcontext()
        if expected is not None
        else pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError)),
    ):
        np.testing.assert_allclose(layer(x, training=True), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.SGD(0.1),
        lambda: keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        lambda: keras.optimizers.Adam(0.1, epsilon=0.1),
        lambda: keras.optimizers.AdamW(0.1, weight_decay=0.3),
        lambda: keras.optimizers.Adam(0.1, amsgrad=True, beta_2=0.5),
    ],
)
def test_fused_updates_equal_the_stock_optimizers(make):
    gradients, ends = RANDOM.randn(5, 2, 7).astype(np.float32), []
    for fuse in (False, True):
        variables, optimizer = [keras.Variable(np.ones(7, np.float32), name=name) for name in "ab"], make()
        optimizer.exclude_from_weight_decay(var_names=["b"])
        if fuse:
            use_fused_kernel(optimizer)
        for pair in gradients:
            optimizer.apply(list(map(tf.constant, pair)), variables)
        ends.append([variable.numpy() for variable in variables])
    np.testing.assert_allclose(*ends, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", [optimizers.SGD, optimizers.AdamW, optimizers.LARS, optimizers.LAMB])
def test_norms_and_biases_do_not_decay(kind):
    inputs = keras.Input((3, 4))
    attended = keras.layers.MultiHeadAttention(2, 2)(inputs, inputs)
    variables = keras.Model(inputs, keras.layers.LayerNormalization(axis=[1, 2])(attended)).trainable_weights
    for variable in variables:
        variable.assign(np.ones(variable.shape))
    optimizer = kind.from_config(kind(0.1, weight_decay=0.5).get_config())
    optimizer.apply([tf.zeros(variable.shape) for variable in variables], variables)
    assert {variable.name for variable in variables if (variable.numpy() != 1).any()} == {"kernel"}


@pytest.mark.parametrize("name", ["cnn", "mlp", "resnet20"])
def test_models_take_an_image_of_any_size_without_channels(name):
    assert BUILT_INS[name]((7, 9), 10)(np.zeros((2, 7, 9), np.float32)).shape == (2, 10)
