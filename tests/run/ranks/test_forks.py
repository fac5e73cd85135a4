"""Edits that people make to train.py, and data and scores of other shapes."""

import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import distamp
import reference
from comparing import bits_of
from distamp import DistampError
from distamp.config import load_config
from distamp.data import ArraySource, DataSet
from distamp.run import checkpoint_files
from launching import TINY, history_of, metrics_of, summary_of, weights_of
from mishaps import hook
from user_code import SEEN

RANKS = [2]
IS_SLOW = True
SMALL = (*TINY, "model={name: mlp, hidden: [16]}", "log.every=2 steps", "train.duration=2 epochs")  # 12 steps
WATCH = {"name": "user_code:Watch"}


def forked(loss=None, body=None, before=None, after=None):
    """train.py with some of its parts replaced. Each gets the parts that are there so far."""

    def train(run):
        parts = type("Parts", (), {"run": run})()
        parts.data = distamp.load_data(run.config.data)
        parts.plan = run.plan(examples=len(parts.data.train))
        parts.model, parts.task = distamp.build_model(run.config.model, parts.data), distamp.build_task(run.config.task)
        parts.optimizer = distamp.DistributedOptimizer(distamp.build_optimizer(run.config.optimizer, parts.plan))
        parts.trained = parts.model
        if before:
            before(parts)

        def usual(batch):
            batch = distamp.augment(batch, run.config.data.augment)
            return parts.task.loss(parts.model(batch.inputs, training=True), batch.targets)

        parts.usual = usual
        parts.step = distamp.TrainStep(
            parts.trained, parts.optimizer, (lambda batch: loss(parts, batch)) if loss else usual
        )
        for batch in run.batches(parts.data.train):
            if body and body(parts, batch) == "break":
                break
            if not body:
                run.log(parts.step(batch))
            if run.is_due("eval"):
                run.report(run.evaluate(parts.model, parts.task, parts.data.test))
        if after:
            after(parts)

    return train


def test_a_fork_that_tracks_nothing_still_saves_stops_and_resumes_its_own_draws(cluster, train):
    def before(parts):
        parts.gain, parts.teacher = keras.Variable(1.0), keras.models.clone_model(parts.model)
        parts.trained = [parts.model, parts.gain]
        parts.run.track(teacher=parts.teacher)

    def loss(parts, batch):
        x = tf.cast(batch.inputs, tf.float32) / 255 * parts.gain + tf.random.normal((8, 8, 3))
        return parts.task.loss(parts.model(x) + parts.teacher(x), batch.targets)

    def body(parts, batch):
        noise = keras.random.uniform(()) + tf.random.uniform(()) + np.random.rand()
        parts.run.log({"noise": noise, f"of rank {cluster.rank}": noise})
        parts.run.log(parts.step(batch._replace(inputs=batch.inputs // (1 + int(noise)))))
        for own, other in zip(parts.teacher.weights, parts.model.weights, strict=True):
            own.assign(0.9 * own + 0.1 * other)

    ended = []
    fork = forked(loss, body, before, after=ended.append)
    unbroken = train(*SMALL, "batch.accumulate=2", name="unbroken", fork=fork)
    for step in (2, 4):  # the first stop meets an evaluation
        run_dir = train(*SMALL, "batch.accumulate=2", fork=fork, hooks=[hook("Signal", step=step)])
    assert len(ended) == 1 and (run_dir / "stopped.json").exists()
    train(*SMALL, "batch.accumulate=2", fork=fork)
    assert (weights_of(run_dir), history_of(run_dir)) == (weights_of(unbroken), history_of(unbroken))
    assert bits_of([*ended[0].teacher.weights, ended[0].gain]) == bits_of([*ended[1].teacher.weights, ended[1].gain])
    noises = [line[f"of rank {rank}"] for line in metrics_of(run_dir) if "noise" in line for rank in range(2)]
    assert len(set(noises)) == 6 and ended[0].gain.numpy() != 1


def test_keys_of_ones_own_are_checked_saved_and_held_to(train, capsys, cluster):
    class Teacher(distamp.Section):
        share: float = 0.5

    class Config(distamp.Config):
        temperature: float = 1.0
        teacher: Teacher = Teacher()

    run_dir = train(*SMALL, "teacher.share=0.25", kind=Config)
    assert load_config(run_dir / "config.yaml", kind=Config).teacher.share == 0.25
    for override, message in [
        ("temperatur=2", "did you mean temperature"),
        ("teacher.share=much", r"teacher\.share should be a valid number"),
        ("teacher.share=0.3", r"teacher\.share was 0\.25 and is now 0\.3"),
    ]:
        with pytest.raises(DistampError, match=message):
            train(*SMALL, override, kind=Config)


def test_a_regularizer_is_trained_on_once_whoever_adds_it(train):
    recipe = (*TINY, "model.name=user_code:Subclassed", "log.every=1 steps", "train.duration=2 steps")
    by_hand = forked(loss=lambda parts, batch: parts.usual(batch) + sum(parts.model.losses))
    without = forked(loss=lambda parts, batch: parts.usual(batch) + 0 * sum(parts.model.losses))
    losses = [
        metrics_of(train(*recipe, name=name, hooks=[WATCH], **fork))[0]["loss"]
        for name, fork in {"usual": {}, "by hand": {"fork": by_hand}, "without": {"fork": without}}.items()
    ]
    assert losses[:2] == pytest.approx([losses[2] + 0.01 * np.square(SEEN["first_weights"][0]).sum()] * 2)


def untracked(parts):
    parts.extra = keras.Variable(1.0, name="extra")


@pytest.mark.parametrize(
    ("edits", "overrides", "message"),
    [
        (
            {"before": untracked, "loss": lambda p, batch: p.usual(batch) * p.extra},
            (),
            "extra.*nothing trains or tracks",
        ),
        ({"loss": lambda p, batch: p.task.loss(p.model(batch.inputs), batch.targets)}, (), "gets uint8 inputs"),
        ({"before": lambda p: p.run.track(plain=keras.optimizers.SGD())}, (), "would train each rank apart"),
        ({"body": lambda p, batch: p.run.track(late=keras.Variable(0.0))}, (), "comes before the loop"),
        ({"body": lambda p, batch: None}, (), "move it below the step"),
        ({}, ("eval.best=max acuracy",), "no single number named acuracy; did you mean accuracy"),
        ({}, ("task.name=user_code:WholeConfusion", "batch.per_rank=10"), "confusion should have a value for each"),
        (
            {
                "loss": lambda p, b: keras.losses.sparse_categorical_crossentropy(
                    b.targets, p.model(distamp.augment(b, p.run.config.data.augment).inputs), True
                )
            },
            ("data.augment=[mixup]",),
            "uses each example's own targets alone",
        ),
    ],
)
def test_an_edit_that_would_go_wrong_unseen_is_refused(train, edits, overrides, message):
    with pytest.raises(DistampError, match=message):
        train(*[each for each in SMALL if not (overrides[1:] and "per_rank" in each)], *overrides, fork=forked(**edits))


@pytest.mark.parametrize(("way", "steps"), [("patience", 6), ("hook", 4), ("hook at an evaluation", 2), ("break", 5)])
def test_ending_early_finishes_the_run(train, way, steps):
    def body(parts, batch):
        parts.run.log(parts.step(batch))
        return "break" if parts.run.step == 4 else None

    overrides = {
        "patience": ["eval.best=max loss", "eval.patience=2"],
        "hook": ["hooks=[{name: 'user_code:Finish', step: 3}]"],
        "hook at an evaluation": ["hooks=[{name: 'user_code:Finish'}]"],
    }.get(way, [])
    recipe = (*SMALL, "eval.every=2 steps", "schedule={name: constant, warmup: 0}", "optimizer.lr=0.01", *overrides)
    run_dir = train(*recipe, fork=forked(body=body if way == "break" else None))
    summary, lines = summary_of(run_dir), metrics_of(run_dir)
    assert summary["steps"] == steps and weights_of(run_dir)
    assert [line["step"] for line in lines][-2:] == [steps] * 2 and summary["eval"] in (
        line.get("eval") for line in lines[-2:]
    )
    assert checkpoint_files.read_newest(run_dir / "checkpoints").progress.step == steps
    assert metrics_of(train(*recipe, fork=forked())) == lines


def test_keras_metrics_and_tables_are_those_of_one_process(train, npz):
    x, y = reference.examples(61)
    metrics = {
        "top2": {"name": "keras.metrics:SparseTopKCategoricalAccuracy", "k": 2},
        "f1": {"name": "keras.metrics:F1Score"},
        "worst": {"name": "user_code:LargestOutput"},
    }
    recipe = {"model": {"name": "user_code:reference_mlp"}, "batch": {"per_rank": 7}, "hooks": [WATCH]}
    task = {"name": "user_code:ConfusionByExample"}
    run_dir = train(data=npz((x, y), (x, y)), eval={"metrics": metrics, "best": "min top2"}, task=task, **recipe)
    logits, scores = SEEN["run"].model(x).numpy(), summary_of(run_dir)["eval"]
    assert scores["top2"] == pytest.approx(np.mean(logits.argmin(axis=1) != y))
    assert scores["f1"] == pytest.approx(keras.metrics.F1Score()(np.eye(3)[y], logits).numpy())
    assert scores["worst"] == pytest.approx(logits.max(), rel=1e-5)
    np.testing.assert_allclose(
        np.multiply(scores["confusion"], 61), tf.math.confusion_matrix(y, logits.argmax(1)), atol=1e-4
    )

    auc = {"auc": {"name": "keras.metrics:AUC", "from_logits": True}, "recall": {"name": "keras.metrics:Recall"}}
    recipe["model"] = {"name": "mlp", "hidden": []}
    run_dir = train(data=npz((x, y > 0), (x, y > 0)), eval={"metrics": auc}, name="binary", **recipe)
    odds, scores = np.diff(SEEN["run"].model(x))[:, 0], summary_of(run_dir)["eval"]
    assert scores["auc"] == pytest.approx(float(keras.metrics.AUC(from_logits=True)(y > 0, odds)))
    assert scores["recall"] == pytest.approx(np.mean(odds[y > 0] > 0))


def test_class_weights_and_an_ignored_label(train, npz):
    x, y = reference.examples(24)
    y[:7] = -1
    task = {"ignore_label": -1, "class_weights": [1, 5, 0.5]}
    recipe = (
        "batch={global: 24, per_rank: 4, reference: 24}",
        "train.duration=1 steps",
        "schedule.warmup=0",
        "optimizer.lr=1",
    )
    run_dir = train(*recipe, "model.name=user_code:reference_mlp", data=npz((x, y), (x, y)), task=task, hooks=[WATCH])
    rows = np.repeat(np.arange(7, 24), np.array([2, 10, 1])[y[7:]])
    (expected,), (loss,) = reference.train([(x[rows], y[rows])], [1.0])
    assert reference.relative_error(SEEN["run"].model.get_weights(), expected) < 1e-5
    accuracy = reference.scores(reference.initial_weights(), x[7:], y[7:])[1]
    assert [metrics_of(run_dir)[0][key] for key in ("loss", "accuracy")] == pytest.approx([loss, accuracy], rel=1e-5)


@pytest.mark.parametrize("task", ["regression", "user_code:Squared", "user_code:SquaredByHand"])
def test_targets_without_a_last_axis_meet_their_own_outputs(train, npz, task):
    x = reference.examples(200)[0]
    recipe = ("model={name: mlp, hidden: []}", "batch={per_rank: 8, reference: 16}", "optimizer.momentum=0")
    assert summary_of(train(*recipe, data=npz((x, x[:, 0]), (x, x[:, 0])), task={"name": task}))["eval"]["loss"] < 0.01


def with_data(data):
    SEEN["data"] = data
    return {"name": "user_code:given_data"}


def test_an_example_with_nan_is_named(train):
    x, y = reference.examples(60)
    x[41, 3] = np.nan
    with pytest.raises(DistampError, match="example 41 of the training set holds NaN"):
        train(
            "model.name=mlp",
            "batch.per_rank=4",
            data=with_data(lambda: DataSet(ArraySource(x, y), ArraySource(x[:9], y[:9]), 3)),
        )


def test_a_pipeline_of_ones_own_gives_each_example_once_and_resumes_exactly(cluster, train):
    x, y = reference.examples(45)

    def data():
        files = tf.data.Dataset.range(5).shuffle(5)
        numbers = files.interleave(lambda file: tf.data.Dataset.range(9 * file, 9 * file + 9), cycle_length=2)
        examples = numbers.map(lambda i: (tf.concat([tf.gather(x, i), [tf.cast(i, tf.float32)]], 0), tf.gather(y, i)))
        noisy = examples.map(lambda x, y: (x / 45 + tf.one_hot(0, 7) * tf.random.normal(()), y))
        test = tf.data.Dataset.from_tensor_slices((np.ones((7, 7), np.float32), y[:7])).batch(3)
        return DataSet(noisy.shuffle(10).repeat().batch(4).prefetch(1), test, 3)

    seen = []

    def body(parts, batch):
        seen.append(np.round(batch.inputs[:, -1] * 45).tolist())
        parts.run.log(parts.step(batch))

    recipe = ("model={name: mlp, hidden: []}", "batch={per_rank: 4, reference: 8}", "train.duration=4 epochs")
    unbroken = train(*recipe, data=with_data(data), name="unbroken", fork=forked(body=body))
    epochs = np.stack(cluster.gather(seen), axis=1).ravel()[:180].reshape(4, 45)
    assert (np.sort(epochs) == np.arange(45)).all() and len({tuple(epoch) for epoch in epochs}) == 4
    assert summary_of(unbroken)["eval"]["examples"] == 7
    train(*recipe, data=with_data(data), hooks=[hook("Signal", step=13)], fork=forked())
    assert weights_of(train(*recipe, data=with_data(data), fork=forked())) == weights_of(unbroken)


def test_examples_of_different_lengths_from_a_source(train):
    random = np.random.RandomState(0)
    rows = [random.randint(1, 5, length) for length in random.randint(1, 70, 64)]
    source, lengths = ArraySource((rows, np.arange(64.0)), [row % 2 for row in rows]), set()

    def body(parts, batch):
        lengths.add(batch.targets.shape[1])
        assert np.array_equal(batch.weights, batch.inputs[0] > 0)
        parts.run.log(parts.step(batch))

    recipe = ("model.name=user_code:tagger", "batch={per_rank: 2, reference: 4}", "optimizer.lr=0.5")
    run_dir = train(*recipe, data=with_data(lambda: DataSet(source, source, 2)), fork=forked(body=body), hooks=[WATCH])
    assert lengths <= {16, 32, 64, 96} and len(lengths) > 1
    tokens = np.concatenate(rows)[None]
    loss = keras.losses.sparse_categorical_crossentropy(tokens % 2, SEEN["run"].model((tokens, np.zeros(1))), True)
    assert summary_of(run_dir)["eval"] == pytest.approx(
        {"loss": np.mean(loss), "accuracy": 1, "examples": 64}, rel=1e-3
    )


def test_a_layer_that_a_hook_unfreezes_is_trained_and_resumed(train):
    recipe, thaw = (
        (*SMALL, "optimizer={name: adamw, lr: 0.01}", "train.ema=0.5"),
        {"name": "user_code:Unfreeze", "step": 3},
    )
    fork = forked(before=lambda parts: setattr(parts.model.layers[2], "trainable", False))
    unbroken = train(*recipe, name="unbroken", hooks=[thaw, WATCH], fork=fork)
    assert (SEEN["first_weights"][0] != SEEN["run"].model.get_weights()[0]).any()
    train(*recipe, hooks=[thaw, hook("Signal", step=7)], fork=fork)
    assert weights_of(train(*recipe, hooks=[thaw], fork=fork)) == weights_of(unbroken)


def test_the_weights_that_were_scored_are_those_that_init_from_loads(cluster, train, npz):
    data, recipe = (
        npz(reference.examples(96), reference.examples(40, seed=2)),
        ("model.name=user_code:normed_mlp", "batch.per_rank=8"),
    )
    run_dir = train(*recipe, "train.ema=0.9", data=data, hooks=[WATCH])
    statistics = SEEN["run"].optimizer.statistics.pairs
    assert len(statistics) == 4 and all((live.numpy() != average.numpy()).any() for live, average in statistics)
    best = checkpoint_files.read(run_dir / "checkpoints/best.npz").progress.scores
    for origin, scores in ((run_dir / "checkpoints/best.npz", best), (run_dir, summary_of(run_dir)["eval"])):
        train(
            *recipe,
            "train.duration=1 steps",
            f"init_from={origin}",
            data=data,
            name=f"from {origin.name}",
            hooks=[WATCH],
        )
        model = SEEN["run"].model
        model.set_weights(SEEN["first_weights"])
        x, y = reference.examples(40, seed=2)
        assert np.mean(keras.losses.sparse_categorical_crossentropy(y, model(x), True)) == pytest.approx(
            scores["loss"], rel=1e-5
        )


@pytest.mark.parametrize(
    ("decay", "expected"), [((), 0), (("optimizer.weight_decay=0",), 0), (("optimizer.weight_decay=0.1",), 0.1)]
)
def test_an_imported_optimizer_decays_as_the_config_says(train, decay, expected):
    train(*SMALL, "optimizer={name: 'keras.optimizers:AdamW', scaling: none}", *decay, hooks=[WATCH])
    assert SEEN["run"].optimizer.inner_optimizer.weight_decay == expected


def test_a_run_directory_survives_what_people_do_to_it(cluster, train, shared_path):
    def do(action):
        cluster.gather("all have read")
        cluster.on_rank_0(lambda: action() and None)

    unbroken = train(*SMALL, name="unbroken")
    first = train(*SMALL, name="first", hooks=[hook("Signal", step=6)])
    notes = ['{"note": "mine"}', "[1]", "# restarted by hand", '{"step": 99, "fid": 3}']
    do(lambda: (first / "metrics.jsonl").open("a").writelines(f"{note}\n" for note in notes))
    do(lambda: shutil.copytree(first, shared_path / "moved", symlinks=True))
    moved = load_config(shared_path / "moved/config.yaml", ["hooks=[]"]).as_values()
    run_dir = train(name="moved", **moved)
    lines = (run_dir / "metrics.jsonl").read_text().splitlines()
    assert weights_of(run_dir) == weights_of(unbroken) and set(notes) < set(lines) and (first / "stopped.json").exists()
    assert len(lines) == len(metrics_of(unbroken)) + len(notes)

    do((run_dir / "model.weights.h5").unlink)
    assert weights_of(train(name="moved", **moved)) == weights_of(unbroken)

    train("train.duration=4 epochs", name="moved", **moved | {"hooks": [hook("Signal", step=15), WATCH]})
    newest = bits_of(SEEN["run"].model.weights)
    assert not (run_dir / "model.weights.h5").exists() and (run_dir / "step-12-model.weights.h5").exists()
    train(*SMALL, f"init_from={run_dir}", "optimizer.lr=0", name="tuned", hooks=[WATCH])
    assert bits_of(SEEN["run"].model.weights) == newest

    for gone in ("checkpoints", "stopped.json"):  # without the second, it looks like a run that was killed
        do(lambda gone=gone: shutil.move(first / gone, shared_path / gone))
        with pytest.raises(DistampError, match="but no checkpoint"):
            train(*SMALL, name="first")
    assert json.loads((first / "metrics.jsonl").read_text().splitlines()[0])["step"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "gelu"}, "activation of a Dense layer was relu"),
        ({"rate": 0.5}, "rate of a Dropout"),
        ({"gain": 2}, "other outputs"),
    ],
)
def test_a_model_whose_code_has_changed_does_not_resume(train, monkeypatch, change, message):
    recipe = (*TINY, "model.name=user_code:being_edited", "train.duration=1 epochs")
    train(*recipe, hooks=[hook("Signal", step=2)])
    monkeypatch.setitem(SEEN, "edits", change)
    with pytest.raises(DistampError, match=f"the code of model has changed.*{message}"):
        train(*recipe)


@pytest.mark.parametrize("mode", ["eval_only", "benchmark"])
def test_evaluating_and_benchmarking_heed_a_signal(train, monkeypatch, mode):
    recipe = ("data.name=mishaps:signalling_data", *SMALL[1:])
    train(*recipe)
    monkeypatch.setenv("SIGNAL_IN_EVALUATION", "1")

    def body(parts, batch):
        parts.step(batch)
        parts.data.test.read(np.array([100] if mode == "benchmark" else [0]))

    with pytest.raises(DistampError, match="stopped by SIGUSR1"):
        train(*recipe, fork=forked(body=body), **{mode: True})
