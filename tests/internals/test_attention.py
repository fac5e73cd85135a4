"""Attention in blocks, and the loss under XLA, against the stock ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from distamp.internals import attention, cudnn_attention
from distamp.internals.fused_layers import fused_layers
from distamp.models.gpt import CausalAttention
from distamp.tasks.classification import Classification

CONTEXT, BLOCK = 11, 4


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", BLOCK)
    keras.config.set_dtype_policy("float32")


def normal(*shape):
    return tf.constant(np.random.RandomState(sum(shape)).randn(*shape), tf.float32)


def with_gradients(function, x, weights=()):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
        total = tf.reduce_sum(y * normal(*y.shape))
    return [y, *tape.gradient(total, [x, *weights])]


def compiled(layer, function, x):
    with fused_layers([layer], xla=True):
        trace = tf.function(lambda x: with_gradients(function, x, layer.weights), jit_compile=True)
        graph = trace.get_concrete_function(x).graph
        scores = [op.inputs[0].shape for op in graph.get_operations() if op.type == "Softmax"]
        assert scores and all(shape[-2] <= BLOCK for shape in scores)
        return trace(x), scores


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=2e-5)


def test_gpt_skips_the_keys_that_a_block_cannot_see():
    layer, x = CausalAttention(2), normal(3, CONTEXT, 24)
    found, scores = compiled(layer, layer, x)
    assert_close(found, with_gradients(layer, x))
    assert {shape[-1] for shape in scores} == {4, 8, 11}


@pytest.mark.parametrize(
    ("case", "dropout"), [("plain", 0), ("causal", 0), ("cross", 0), ("mask", 0), ("mask", 0.5), ("padding", 0)]
)
def test_multi_head_attention(case, dropout):
    layer, x = keras.layers.MultiHeadAttention(2, 4, 6, dropout=dropout), normal(3, CONTEXT, 8)
    mask = (normal(3, CONTEXT, CONTEXT) > 0) & (tf.range(CONTEXT) != 5)[:, None]  # one query may see nothing
    options = {
        "causal": {"use_causal_mask": True},
        "mask": {"attention_mask": mask},
        "padding": {"value_mask": mask[:, 0]},
    }.get(case, {})

    def call(x):
        return layer(x, x[:, :7] if case == "cross" else x, **options)

    call(x)
    assert_close(compiled(layer, call, x)[0], with_gradients(call, x, layer.weights))


def test_the_backward_pass_drops_the_weights_that_the_forward_pass_did():
    layer, x = keras.layers.MultiHeadAttention(2, 4, dropout=0.5, use_bias=False), normal(3, CONTEXT, 8)
    plain = layer(x, x)
    (y, gradient, *_), _ = compiled(layer, lambda value: layer(x, value, key=x, training=True), x)
    assert not np.allclose(y, plain, atol=0.01)
    # The result is linear in the values, so their product with their gradient is the total itself.
    assert np.sum(gradient * x) == pytest.approx(np.sum(y * normal(*y.shape)), rel=1e-4)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_loss_under_xla(smoothing):
    logits, labels = 30 * normal(3, 5, 7), tf.reshape(tf.range(15) % 7, (3, 5))

    def loss(logits, labels=labels):
        return Classification(smoothing).loss(logits, labels)

    assert_close(tf.function(lambda x: with_gradients(loss, x), jit_compile=True)(logits), with_gradients(loss, logits))
    assert np.isnan(tf.function(loss, jit_compile=True)(logits, labels + 7)).all()


@pytest.mark.parametrize("kernel", ["right", "wrong", "missing"])
def test_cudnn_is_used_only_where_it_gives_the_plain_results(kernel, monkeypatch, capsys):
    def plain(queries, keys, values):
        scores = tf.cast(tf.matmul(queries, keys, transpose_b=True), tf.float32)
        is_seen = np.tri(16, k=kernel == "wrong", dtype=bool)
        return tf.matmul(tf.cast(tf.nn.softmax(tf.where(is_seen, scores, -1e9)), values.dtype), values)

    def in_tensorflow(operands, results, is_causal):
        calls.append(operands[0].shape[0])
        if len(operands) == 3:
            return plain(*operands), tf.zeros(results[1].shape)
        own = [tf.identity(each) for each in operands[:3]]
        return tf.gradients(plain(*own), own, operands[4])

    calls = []
    monkeypatch.setenv("DISTAMP_CUDNN_ATTENTION", "1")
    if kernel != "missing":
        monkeypatch.setattr(cudnn_attention, "call_kernel", in_tensorflow)
    cudnn_attention.is_proved.cache_clear()
    operands = [tf.constant(np.random.RandomState(seed).randn(3, 2, 16, 8) / 2, tf.float16) for seed in range(3)]
    found, expected = (
        tf.function(lambda *each, function=function: function(*each, is_causal=True), jit_compile=True)(*operands)
        for function in (attention.attend, attention.attend_in_blocks)
    )
    np.testing.assert_allclose(found, expected, atol=0.01)
    assert (3 in calls) == (kernel == "right") == ("is not used" not in capsys.readouterr().err)
