"""What each kind of step asks of its GPU. The stand-in computes nothing, so other tests prove the values."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import cuda_log
import distamp

RANKS = []  # tests/gpu/test_launches.py starts these
STEPS = 6
IMAGES = {"name": "synthetic", "size": 64, "examples": 256, "test_examples": 8}
WIDE = {"name": "mlp", "hidden": [2048] * 7}  # four buckets


@pytest.fixture
def steps():
    """Gives the steps of this test, but for the first, which compiles."""
    start = cuda_log.own_log().stat().st_size
    return lambda: cuda_log.steps_in(cuda_log.own_log().read_text()[start:])


@pytest.fixture
def run(train):
    def run(*overrides, **sections):
        recipe = {
            "data": IMAGES | {"size": 8},
            "model": {"name": "cnn"},
            "precision": {"mode": "fp16"},
            "batch": {"per_rank": 4, "global": 8, "reference": 8},
            "train": {"duration": f"{STEPS} steps"},
            "hooks": [{"name": "cuda_log:Marks"}],
        }
        start = cuda_log.own_log().stat().st_size
        train(*overrides, **recipe | sections)
        return require_no_waits(cuda_log.steps_in(cuda_log.own_log().read_text()[start:]))

    return run


def require_no_waits(steps):
    assert len(steps) == STEPS - 1 and all(step.kernels and step.buckets for step in steps)
    assert {(step.copies_to_host, step.waits) for step in steps} == {(0, 0)}
    return steps


def require_overlap(steps):
    """All leave before the backward pass ends, but the last bucket of gradients and the small one of the logs."""
    for step in steps:
        assert len(step.buckets) > 3
        assert step.early_bytes == sum(bucket.size for bucket in step.buckets[:-2])


@pytest.mark.parametrize(
    "overrides",
    [
        "precision.mode=fp32",
        "precision.mode=bf16",
        "precision.method=rewrite",
        "train.xla=false",
        "train.xla=false batch.per_rank=2",
        "train.sync_batch_norm=true",
        "optimizer.shard=true optimizer.name=adamw optimizer.clip_norm=1 train.ema=0.9",
        "optimizer.shard=true train.xla=false",
        "train.ema=0.9 optimizer.name=lamb optimizer.clip_norm=1 task.ignore_label=9 data.augment=[flip,crop,mixup]",
    ],
)
def test_a_way_to_run(run, overrides):
    run(*overrides.split())


@pytest.mark.parametrize("name", ["resnet20", "googlenet", "alexnet"])
def test_a_built_in_model(run, name):
    run(model={"name": name}, data=IMAGES)


def test_resnet50_overlaps(run):
    require_overlap(run(model={"name": "resnet50"}, data=IMAGES))


def test_gpt_overlaps(run, shared_path):
    (shared_path / "text.txt").write_text("to be or not " * 8000)
    data = {"name": "text", "path": str(shared_path / "text.txt"), "context": 1024}
    require_overlap(run(model={"name": "gpt", "depth": 3}, data=data, task={"name": "language_model"}))


@pytest.mark.parametrize("is_proved", [False, True])
def test_cudnns_attention_is_compiled_in_only_once_it_is_proved(is_proved, monkeypatch, capsys):
    from distamp.internals import cudnn_attention
    from distamp.models.gpt import gpt

    monkeypatch.setenv("DISTAMP_CUDNN_ATTENTION", "1")
    if is_proved:  # which it cannot be here, where all results are zero
        monkeypatch.setattr(cudnn_attention, "is_proved", lambda *shapes: True)
    distamp.set_precision("fp16")
    model, optimizer = gpt((256,), 8, depth=1, width=128, heads=2), distamp.DistributedOptimizer(keras.optimizers.SGD())
    step = distamp.TrainStep(model, optimizer, lambda x: tf.reduce_mean(model(x, training=True) ** 2))
    step(tf.zeros((4, 256), tf.int64))
    assert ("fmhaSoftmaxBackward" in str(step.graph.as_graph_def())) == is_proved
    assert ("does not give the plain results" in capsys.readouterr().err) != is_proved


def test_recomputing_halves_the_memory_of_a_deep_model_and_still_overlaps(run, shared_path):
    (shared_path / "text.txt").write_text("to be or not " * 24000)
    data = {"name": "text", "path": str(shared_path / "text.txt"), "context": 512}
    model, peaks = {"name": "gpt", "depth": 8, "width": 512, "heads": 8}, []
    for on in (False, True):
        gc.collect()
        tf.config.experimental.reset_memory_stats("GPU:0")
        before = tf.config.experimental.get_memory_info("GPU:0")["current"]
        options = f"train.recompute={on}", "batch={per_rank: 32, global: 64, reference: 64}", "task.name=language_model"
        require_overlap(run(*options, name=f"run{on}", model=model, data=data))
        peaks.append(tf.config.experimental.get_memory_info("GPU:0")["peak"] - before)
    assert peaks[1] < peaks[0] / 2


def test_an_embedding_leaves_as_rows(steps):
    ids = keras.Input((4,), dtype="int64")
    model = keras.Model(ids, keras.layers.Dense(2)(keras.layers.Embedding(2**20, 16)(ids)))
    optimizer = distamp.DistributedOptimizer(keras.optimizers.Adam())
    step, tokens = (
        distamp.TrainStep(model, optimizer, lambda x: tf.reduce_mean(model(x) ** 2)),
        tf.ones((8, 4), tf.int64),
    )
    for _ in range(STEPS):
        step(tokens)
        cuda_log.mark()
    assert all(sum(bucket.size for bucket in each.buckets) < 2**13 for each in require_no_waits(steps()))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_last_micro_batch_overlaps(run, accumulate):
    require_overlap(run(f"batch.per_rank={4 // accumulate}", model=WIDE))


def test_fit_overlaps(steps):
    distamp.set_precision("fp16")
    model = keras.Sequential([keras.Input((8,)), *(keras.layers.Dense(2048, "relu") for _ in range(7))])
    distamp.compile(model, keras.optimizers.Adam(), loss="mse")
    examples = np.ones((8 * STEPS, 8), np.float32), np.ones((8 * STEPS, 2048), np.float32)
    marks = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: cuda_log.mark())
    model.fit(distamp.shard(examples, 4), validation_data=distamp.shard(examples, 4), callbacks=[marks], verbose=0)
    assert model.jit_compile
    assert all(step.copies_to_host <= 1 for step in steps()[1:3])  # Keras reads the loss for its callbacks
    require_overlap(steps())


@pytest.mark.parametrize("kind", ["gpt", "stock"])
def test_attention_takes_memory_in_proportion_to_the_context(kind):
    from distamp.models.gpt import gpt

    def stock(context):
        tokens = keras.Input((context,), dtype="int64")
        x = keras.layers.Embedding(8, 64)(tokens)
        return keras.Model(tokens, keras.layers.MultiHeadAttention(8, 8)(x, x, use_causal_mask=True))

    def peak(context):
        model = stock(context) if kind == "stock" else gpt((context,), 8, depth=1, width=64, heads=8)
        optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD())
        step = distamp.TrainStep(model, optimizer, lambda x: tf.reduce_mean(model(x, training=True) ** 2))
        step.trace(tokens := tf.zeros((8, context), tf.int64))
        gc.collect()
        tf.config.experimental.reset_memory_stats("GPU:0")
        before = tf.config.experimental.get_memory_info("GPU:0")["current"]
        step(tokens)
        return tf.config.experimental.get_memory_info("GPU:0")["peak"] - before

    assert 1.5 < peak(2048) / peak(1024) < 2.5
