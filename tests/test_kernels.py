"""Each fast path against the plain one, and the models."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from distamp.models import BUILT_INS
from distamp.optim import optimizers
from distamp.optim.kernels import use_fused_kernel
from distamp.training.fused_layers import fused_layers

RANDOM = np.random.RandomState(0)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-4),
        ({"center": False, "scale": False}, 1e-4),
        ({"axis": 1}, 0),
        ({"trainable": False}, 0),
        ({"dtype": "mixed_float16"}, 1e-2),
        ({"dtype": "mixed_bfloat16"}, 5e-2),
    ],
)
def test_fused_batch_norm_equals_the_stock_layer(options, tolerance):
    x, upstream = (tf.constant(RANDOM.randn(2, 3, 3, 4) * 2 + 1, tf.float32) for _ in range(2))

    def results(fuse):
        layer = keras.layers.BatchNormalization(
            momentum=0.5, gamma_initializer=keras.initializers.Constant(2), **options
        )
        layer.build(x.shape)

        @tf.function
        def step(x):
            with tf.GradientTape() as tape, fused_layers([layer] * fuse):
                tape.watch(x)
                y = tf.cast(layer(x, training=True), tf.float32)
            return [y, *tape.gradient(y, [x, *layer.trainable_weights], upstream)]

        found = [*step(x), *layer.get_weights()]
        assert "call" not in vars(layer)
        return found

    for fused, stock in zip(results(True), results(False), strict=True):
        np.testing.assert_allclose(fused, stock, rtol=tolerance, atol=tolerance)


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


@pytest.mark.parametrize("shape", [(32, 32, 3), (7, 9)])
@pytest.mark.parametrize("name", BUILT_INS)
def test_models_take_any_image(name, shape):
    model = BUILT_INS[name](shape, 10)
    assert model(np.zeros((2, *shape), np.float32)).shape == (2, 10)
    if (name, shape) == ("resnet20", (32, 32, 3)):
        assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == 269_722
