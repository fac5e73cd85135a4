"""What a run says of itself: its precision, its time, its gradients, and the files for other tools."""

import dataclasses
import re
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import reference
import user_code
from distamp import DistampError
from distamp.run.matrix_work import matrix_work
from distamp.run.precision_report import PrecisionReport
from distamp.run_directory import read_records
from distamp.step.precision import Precision
from launching import TINY, metrics_of, summary_of

RANKS = [2]
BRIEF = (*TINY, "train.duration=8 steps")
LINEAR = "model={name: mlp, hidden: []}"


@pytest.fixture
def printed(cluster, capsys):
    """What rank 0 has printed since the last call. The others print nothing."""

    def read():
        first, *others = cluster.gather(capsys.readouterr().out)
        assert not any(others)
        return first

    return read


def test_the_report_tells_fp32_mixed_and_secretly_fp32_apart(train, printed, shared_path):
    def share(name, mode, fp32_layers, *overrides):
        model = f"model={{name: 'user_code:partly_fp32', count: {fp32_layers}}}"
        return summary_of(train(*BRIEF, model, f"precision.mode={mode}", *overrides, name=name))["half_precision_share"]

    assert share("full", "fp32", 0) == 0 and "half precision 0.0% of" in printed()
    assert share("mixed", "fp16", 0, "train.xla=true", "batch.accumulate=2") == 1
    assert re.search(r"half precision 100\.0% of .*\nwarning: fp16 gains nothing here", printed())
    # The first layer needs no gradient for its input.
    first, second = 2 * 192 * 16, 3 * 16 * 10
    assert share("partly", "bf16", 1, "precision.report=true") == pytest.approx(second / (first + second))
    assert re.search(r"/first +92\.8% +float32\n.*/second +7\.2% +bfloat16 +10\n", printed())
    with pytest.raises(DistampError, match="is fp16, but no matrix product or convolution runs in it"):
        share("secretly", "fp16", 2)
    assert not (shared_path / "secretly/checkpoints").exists()


@pytest.mark.parametrize(
    ("layer", "shape", "multiplications"),
    [
        (layers.Conv2D(6, 3, strides=2), (2, 9, 9, 5), 2 * 4 * 4 * 6 * 3 * 3 * 5),
        (layers.Conv2DTranspose(6, 2, strides=2), (2, 4, 4, 5), 2 * 4 * 4 * 5 * 2 * 2 * 6),
        (layers.DepthwiseConv2D(3, depth_multiplier=2), (2, 5, 5, 3), 2 * 3 * 3 * 6 * 3 * 3),
        (layers.Dense(7), (2, 3, 5), 2 * 3 * 5 * 7),
        (layers.EinsumDense("...w,wv->...v", 7), (2, 3, 5), 2 * 3 * 5 * 7),
        (layers.SimpleRNN(4), (2, 3, 5), 3 * 2 * (5 + 4) * 4),
    ],
)
def test_the_work_of_each_kind_of_layer(layer, shape, multiplications):
    def forward_and_backward(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return y, tape.gradient(y, [x, *layer.trainable_weights])

    x = tf.ones(shape)
    layer(x)
    works = matrix_work(tf.function(forward_and_backward).get_concrete_function(x).graph)
    assert sum(work.flops for work in works) == pytest.approx(3 * 2 * multiplications, rel=0.01)


def test_cudnns_recurrent_layers_count_and_sparse_products_do_not():
    def unusual():
        x, state, weights = (tf.ones(shape, tf.float16) for shape in ((3, 2, 5), (1, 2, 4), (176,)))
        lstm = tf.raw_ops.CudnnRNNV3(input=x, input_h=state, input_c=state, params=weights, sequence_lengths=[3, 3])
        return lstm[0], tf.sparse.sparse_dense_matmul(tf.sparse.eye(2), tf.ones((2, 2)))

    (work,) = matrix_work(tf.function(unusual).get_concrete_function().graph)
    assert (work.flops, work.dtype) == (2 * 3 * 2 * 176, tf.float16)


def test_on_a_gpu_the_report_points_out_odd_sizes_and_old_hardware(cluster):
    model = keras.Sequential([layers.Dense(n, dtype="mixed_bfloat16", name=f"to_{n}") for n in (64, 50_257)])
    model.build((8, 64))
    graph = tf.function(lambda: model(tf.ones((8, 64)))).get_concrete_function().graph
    volta = dataclasses.replace(cluster, on_gpu=True, fast_modes=["fp16"])
    _, warning, hint = PrecisionReport(Precision("bf16", "fp32", None), volta, [graph]).lines()
    assert "below compute capability 8.0" in warning and hint.endswith("to_50257 (50257)")


def test_the_rewrite_makes_an_fp32_model_mixed_or_says_why_not(cluster, train, npz, printed):
    recipe = {
        "data": npz(reference.examples(101), reference.examples(9)),
        "model": {"name": "user_code:reference_mlp"},
        "batch": {"global": 24, "reference": 24},
        "optimizer": {"lr": 0.2},
        "train": {"duration": "6 steps"},
        "schedule": {"name": "constant", "warmup": 0},
    }
    run_dir = train(
        "precision={method: rewrite, mode: bf16, wire: fp16}", hooks=[{"name": "user_code:Watch"}], **recipe
    )
    converted, nodes = map(int, re.search(r"100\.0% of .* converted (\d+) of (\d+) nodes", printed()).groups())
    assert 5 <= converted < nodes and metrics_of(run_dir)[-2]["loss_scale"] == 2**15
    model = user_code.SEEN["run"].model
    history, _ = reference.train(reference.stream(*reference.examples(101), 24, 6), [0.2] * 6)
    assert model.compute_dtype == "float32" and 1e-4 < reference.relative_error(model.get_weights(), history[-1]) < 5e-2

    mixed = "model={name: 'user_code:partly_fp32', count: 2, dtype: mixed_bfloat16}"
    train(*BRIEF, mixed, "precision={method: rewrite, mode: bf16}", name="mixed")
    assert "already mixed" in printed()
    with pytest.raises(DistampError, match="no suitable device for fp16"):
        train(*BRIEF, "precision={method: rewrite, mode: fp16}", name="device")
    with pytest.raises(DistampError, match="converts nothing in a step that is compiled by XLA"):
        train(*BRIEF, "precision.method=rewrite", "train.xla=true", name="xla")
    train(*BRIEF, LINEAR, "precision.method=rewrite", name="fp32")
    assert "half precision 0.0% of the matrix and convolution work; the rewrite converted nothing" in printed()


def test_a_slow_source_on_one_rank_is_reported_as_input_bound(cluster, train, printed):
    recipe = (LINEAR, "batch={per_rank: 8, reference: 16}", "train.duration=12 steps", "log.every=6 steps")
    usage = summary_of(train(*recipe, data={"name": "user_code:SlowData", "seconds": 0.4}))["usage"]
    assert usage["limit"] == "input" and usage["input"] + usage["compute"] + usage["exchange"] == pytest.approx(1)
    assert usage["exchange"] > usage["compute"] > 0 and usage["peak_memory"] > 1e8 and usage["flops_per_second"] > 0
    output = printed()
    # The first steps may get batches that were read while the step compiled, and so have another limit.
    assert re.findall(r"hint: [^;]*", output)[-1] == "hint: the run is input-bound"
    assert re.search(r"step 6/12 .* examples/s +0:00:\d\d left\n", output) and "\x1b" not in output


def test_tensorboard_reads_each_step_once_after_a_crash(cluster, train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    recipe = (*TINY, LINEAR, "train.duration=16 steps", "log.every=1 steps", "checkpoint.every=3 steps")
    with pytest.raises(OSError, match="on fire"):
        train(*recipe, hooks=[{"name": "user_code:Raise", "step": 5}])
    run_dir = train(*recipe)
    events, lines = EventAccumulator(str(run_dir / "tensorboard")).Reload(), metrics_of(run_dir)
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 9))
    assert [event.value for event in events.Scalars("train/lr")] == pytest.approx([x["lr"] for x in lines if "lr" in x])
    assert events.Scalars("eval/accuracy")[-1].value == pytest.approx(summary_of(run_dir)["eval"]["accuracy"])
    assert events.Scalars("usage/exchange")


def test_the_gradient_range_and_the_first_overflow(train, npz, printed):
    recipe = {
        "data": npz(reference.examples(24), reference.examples(9)),
        "batch": {"global": 24, "reference": 24},
        "hooks": [{"name": "gradient_range"}],
    }
    run_dir = train("model.name=user_code:reference_mlp", "train.duration=1 steps", "schedule.warmup=0", **recipe)
    (weights,), _ = reference.train([reference.examples(24)], [1.0])
    gradient = np.concatenate([(a - b).ravel() for a, b in zip(reference.initial_weights(), weights, strict=True)])
    exponents, counts = np.unique(np.floor(np.log2(np.abs(gradient))).astype(int), return_counts=True)
    (record,) = read_records(run_dir / "gradients.jsonl")
    assert record["exponents"] == dict(zip(map(str, exponents), counts, strict=True))

    steep = ("model.name=user_code:with_a_steep_middle", "precision.mode=fp16", "train.duration=16 steps")
    run_dir = train(*steep, "optimizer.lr=1e-9", name="steep", **recipe)
    *overflows, last = read_records(run_dir / "gradients.jsonl")
    assert len(overflows) == metrics_of(run_dir)[-2]["skipped_steps"] > 0
    assert overflows[0]["overflow"].endswith("middle/bias") and "overflowed, first in " in printed()
    assert last["too_large"] == 0 and last["underflow"] <= last["underflow_unscaled"]


def test_the_benchmark_times_the_step_and_writes_nothing(cluster, train, printed, monkeypatch):
    if cluster.rank == 1:  # only this rank finds its steps slow, and asks the others to look at the flags again
        monkeypatch.setattr("distamp.run.loop.SLOW_STEP_SECONDS", 0)
    monkeypatch.setattr(sys.modules["distamp.run.benchmark"], "MOST_STEPS", 20)
    run_dir = train(*TINY, LINEAR, "batch.accumulate=2", benchmark=True)
    pattern = r"step time +([\d.]+) ± [\d.]+ ms over 20 steps\nthroughput +([\d,]+) examples/s.*\d+% efficiency"
    milliseconds, rate = re.search(pattern, printed(), re.DOTALL).groups()
    assert float(rate.replace(",", "")) == pytest.approx(32_000 / float(milliseconds), rel=0.02)
    assert not run_dir.exists()
