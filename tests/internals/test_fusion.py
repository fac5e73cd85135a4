"""A trace after `fused` against the same trace as TensorFlow runs it."""

import gc
import weakref
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from distamp.internals import fusion
from distamp.internals.graph_edits import live_ops
from distamp.internals.graphs import functions_of

RANDOM = np.random.RandomState(0)
IMAGES, SEQUENCES = (2, 5, 5, 6), (3, 4, 6)


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(fusion, "LEAST_WORK", 1)


def kinds_in(graph):
    found = [op.type for op in live_ops(graph)]
    loops = [op for op in live_ops(graph) if op.type.endswith("While")]
    return found + [kind for op in loops for body, _ in functions_of(op) for kind in kinds_in(body)]


def plain_and_fused(function, *arguments):
    plain, other = (tf.function(lambda *each: function(*each)).get_concrete_function(*arguments) for _ in range(2))
    fast = fusion.fused(other)
    return tf.nest.flatten(plain(*arguments)), tf.nest.flatten(fast(*arguments)), kinds_in(fast.graph)


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = np.float64(ours), np.float64(theirs)
        assert ours.shape == theirs.shape and np.abs(theirs).max() > 0
        np.testing.assert_allclose(ours, theirs, atol=tolerance * max(np.abs(theirs).max(), 1))


class Gated(layers.Layer):
    """Of a user's own, with a maximum, a slice and a custom gradient."""

    def build(self, shape):
        self.scale = self.add_weight((shape[-1],), "random_normal")

    def call(self, x):
        first, second = ops.split(ops.silu(x * self.scale + 1), 2, axis=-1)
        gated = first * ops.tanh(second) / (1 + ops.max(first * 1.01, axis=1, keepdims=True) ** 2)
        return ops.concatenate([gated, ops.pad(x[:, 1:], [(0, 0), (1, 0), (0, 0)])], axis=-1)


def attention():
    layer = layers.MultiHeadAttention(2, 3, use_bias=False)
    inputs = keras.Input(SEQUENCES[1:])
    return keras.Model(inputs, layer(inputs, inputs, use_causal_mask=True))


def with_norm():
    return keras.Sequential(
        [layers.Conv2D(5, 3, use_bias=False), layers.BatchNormalization(), layers.Activation("elu")]
    )


# Each with the op that must be gone.
LAYERS = {
    "dense": (partial(layers.Dense, 5, "gelu", bias_initializer="ones"), SEQUENCES, "Erfc"),
    "layer norm": (partial(layers.LayerNormalization, gamma_initializer="random_normal"), SEQUENCES, "Rsqrt"),
    "batch norm": (with_norm, IMAGES, "SquaredDifference"),
    "attention": (attention, SEQUENCES, "Einsum"),
    "pointwise": (partial(layers.Conv2D, 5, 1, activation="silu"), IMAGES, "Conv2DBackpropFilter"),
    "depthwise": (partial(layers.DepthwiseConv2D, 5, 2, "same", 2, activation="softplus"), IMAGES, "Softplus"),
    "own": (Gated, SEQUENCES, "Tanh"),
    "recurrent": (partial(layers.LSTM, 5, return_sequences=True), SEQUENCES, "Sigmoid"),
}


@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-5), ("mixed_bfloat16", 5e-2)])
@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name, policy, tolerance):
    make, shape, gone = LAYERS[name]
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    try:
        layer, x = make(), tf.constant(np.random.randn(*shape), tf.float32)
        upstream = tf.constant(np.random.randn(*layer(x).shape), tf.float32)
    finally:
        keras.config.set_dtype_policy("float32")

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cast(layer(x, training=True), tf.float32)
        return [y, *tape.gradient(y, [x, *layer.trainable_weights], upstream)]

    expected, found, kinds = plain_and_fused(step, x)
    assert "PartitionedCall" in kinds and gone not in kinds
    assert_close(found, expected, tolerance)


@pytest.mark.parametrize("name", ["dense", "layer norm", "attention", "own"])
def test_second_order_and_forward_mode_derivatives(name):
    make, shape, _ = LAYERS[name]
    layer, x = make(), tf.constant(RANDOM.randn(*shape), tf.float32)
    layer(x)

    def derivatives(x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(layer(x))
            penalty = tf.square(inner.gradient(y, x))
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as forward:
            y = layer(x)
        return [forward.jvp(y), *outer.gradient(penalty, layer.trainable_weights)]

    expected, found, _ = plain_and_fused(derivatives, x)
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize(
    ("equation", "first", "second", "is_lowered"),
    [
        ("abc,cde->abde", (2, 3, 4), (4, 5, 2), True),
        ("aecd,abcd->acbe", (2, 3, 4, 5), (2, 6, 4, 5), True),
        ("...ij,jk->...ki", (2, 3, 4, 5), (5, 6), True),
        ("...i,...i->...", (2, 3, 4), (3, 4), True),
        ("ij,kl->jlik", (2, 3), (4, 5), True),
        ("ij,ji->", (2, 3), (3, 2), False),
        ("...i,...i->...", (2, 1, 4), (3, 4), False),
        ("ii,ij->j", (3, 3), (3, 4), False),
        ("ij,jk->k", (2, 3), (3, 4), False),
    ],
)
def test_an_einsum(equation, first, second, is_lowered):
    operands = [tf.constant(RANDOM.randn(*shape), tf.float32) for shape in (first, second)]
    _, found, kinds = plain_and_fused(partial(tf.einsum, equation), *operands)
    assert ("Einsum" not in kinds) == is_lowered
    assert_close(found, [np.einsum(equation, *operands)], 1e-5)


@pytest.mark.parametrize("axes", [[0, 1], [0], [0, 1, 2], [-4, -3], [1, 2, 3]])
def test_a_sum_of_products(axes):
    first, second = (tf.constant(RANDOM.randn(2, 3, 4, 3), tf.float32) for _ in range(2))
    expected, found, _ = plain_and_fused(lambda a, b: tf.reduce_sum(tf.matmul(a, b, True), axes), first, second)
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("kernel_shape", [(3, 4), (1, 3, 4)])
def test_a_product_and_its_gradients(kernel_shape):
    def function(x, kernel):
        y = tf.sin(tf.matmul(x, kernel))
        return [y, *tf.gradients(y, [x, kernel])]

    operands = [tf.constant(RANDOM.randn(*each), tf.float32) for each in ((2, 5, 3), kernel_shape)]
    expected, found, _ = plain_and_fused(function, *operands)
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("shape", [(2**15,), (33, 1001)])
def test_random_numbers_keep_their_bits(shape):
    draw = partial(tf.random.stateless_uniform, shape, dtype=tf.bfloat16)
    expected, found, kinds = plain_and_fused(draw, tf.constant([7, 2**31 - 1]))
    assert "StatelessRandomUniformV2" not in kinds and np.array_equal(found, expected)


def test_rounding_is_that_of_tensorflow():
    halfway = np.uint32([0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    x = tf.constant([*RANDOM.randn(1000), *halfway, np.inf, -np.inf, np.nan], tf.float32)
    expected, found, kinds = plain_and_fused(lambda x: tf.cast(-tf.nn.relu(x), tf.bfloat16), x)
    assert "Cast" not in kinds
    np.testing.assert_array_equal(np.float32(found), np.float32(expected))


def test_a_threshold_meets_the_numbers_that_it_was_taken_from():
    def chosen(x):
        scores = tf.sigmoid(x * 1.7)
        return tf.cast(scores >= tf.math.top_k(scores, 2).values[:, -1:], tf.bfloat16) * scores

    _, (found,), kinds = plain_and_fused(chosen, tf.constant(RANDOM.randn(200, 8), tf.bfloat16))
    assert "GreaterEqual" not in kinds and (np.float32(found) > 0).sum(axis=1).min() == 2


def test_writes_and_assertions_keep_their_order():
    variable = tf.Variable(tf.ones(4))

    def function(x):
        doubled = 2 * tf.tanh(x)
        variable.assign(doubled * 3 + 1)
        with tf.control_dependencies([tf.debugging.assert_positive(x, "negative")]):
            return tf.exp(doubled) * variable + 1

    x = tf.constant([1.0, 2, 3, 4])
    expected, found, _ = plain_and_fused(function, x)
    assert_close(found, expected, 1e-6)
    trace = tf.function(function).get_concrete_function(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="negative"):
        fusion.fused(trace)(-x)


def test_the_compiled_programs_keep_no_model_alive():
    layer, x = layers.Dense(7, "gelu"), tf.ones((3, 9))
    layer(x)
    plain_and_fused(layer, x)
    handle = weakref.ref(layer.kernel.value.handle)
    del layer
    gc.collect()
    assert handle() is None
