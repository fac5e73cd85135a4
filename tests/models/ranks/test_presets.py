"""KerasHub presets by config, against KerasHub's own preprocessing and Keras's own step."""

import csv
import time

import numpy as np
import pytest

import distamp
import first_update
import reference
import tiny_presets
from distamp import DistampError
from distamp.cli.export import export
from distamp.cli.predict import predict
from distamp.data.sources.presets import from_preset, load_keras_hub
from first_update import ONE_STEP, Record, error_of_update
from launching import summary_of, weights_of

RANKS = [2]
IS_SLOW = True
BATCH = {"per_rank": 2, "global": 8, "reference": 8}
TEXTS, LABELS = (np.array(column) for column in zip(*tiny_presets.texts(), strict=True))


@pytest.fixture(scope="module")
def files(cluster, tmp_path_factory):
    return cluster.on_rank_0(lambda: str(tiny_presets.write_all(tmp_path_factory.mktemp("presets"))))


def recipe(files, name, **model):
    source, table = ("prompts", "prompts.jsonl") if name == "gpt" else ("labelled_text", "texts.csv")
    return {
        "data": {"name": source, "path": f"{files}/{table}", "test_path": f"{files}/{table}"},
        "model": {"name": "keras_hub", "preset": f"{files}/{name}", **model},
        "batch": BATCH,
    }


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_first_update_of_an_image_preset(train, npz, files):
    x, y = np.random.RandomState(0).randint(256, size=(8, 6, 6, 3), dtype=np.uint8), np.arange(8) % 3
    model = {"name": "keras_hub", "preset": f"{files}/resnet"}
    train(data=npz((x, y), (x, y)), model=model, batch=BATCH | {"per_rank": 4}, **ONE_STEP)
    plain = first_update.plain_classifier("ImageClassifier", f"{files}/resnet", 3)
    assert all(map(np.array_equal, plain.backbone.get_weights(), Record.before, strict=False))
    assert error_of_update(plain, Record.before, Record.after, np.float32(x), y) < 1e-3


def test_the_first_update_of_a_text_classifier(train, files):
    train(**recipe(files, "bert"), **ONE_STEP)
    ((x, y),) = reference.stream(TEXTS, np.int64(LABELS == "metal"), 8, 1)
    plain = first_update.plain_classifier("TextClassifier", f"{files}/bert", 2)
    assert error_of_update(plain, Record.before, Record.after, x.tolist(), y) < 1e-3


def test_the_first_update_of_lora_on_the_answers_alone(train, files):
    train(**recipe(files, "gpt", lora_rank=2), **ONE_STEP)
    ((x, y),) = reference.stream(TEXTS, LABELS, 8, 1)
    plain = first_update.plain_language_model(f"{files}/gpt", 2)
    batch = first_update.answers_batch(plain, [f"{text}=" for text in x], y.tolist())
    assert error_of_update(plain, Record.before, Record.after, *batch) < 1e-3


def test_lora_sends_and_stores_only_its_adapters_and_resumes_exactly(cluster, train, files, shared_path, monkeypatch):
    sent, allreduce = {}, type(cluster).allreduce

    def noting(self, tensor, name):
        sent[name] = tensor.shape.num_elements() if "bucket" in name else 0
        return allreduce(self, tensor, name)

    monkeypatch.setattr(type(cluster), "allreduce", noting)
    lora = recipe(files, "gpt", lora_rank=2) | {
        "optimizer": {"name": "adamw"},
        "train": {"duration": "4 steps"},
        "precision": {"mode": "fp16", "loss_scale": 128},
    }
    whole = train("checkpoint.every=1 steps", name="whole", **lora)
    adapters = 2 * (16 * 2 * 2 + 2 * 8)
    assert adapters <= sum(sent.values()) < adapters + 50
    (frozen,) = whole.glob("checkpoints/frozen/*")
    sizes = [path.stat().st_size for path in whole.glob("checkpoints/examples-*")]
    assert len(sizes) == 3 and max(sizes) < frozen.stat().st_size / 5
    assert (train(hooks=[{"name": "mishaps:Signal", "step": 2}], **lora) / "stopped.json").exists()
    assert weights_of(train(**lora)) == weights_of(whole)

    # Keras's weights file has the adapters merged in, and the new ones must still learn.
    distamp.set_precision("fp32")
    plain, model = load_keras_hub().models.CausalLM.from_preset(f"{files}/gpt"), distamp.load_model(whole)
    plain.load_weights(whole / "model.weights.h5")
    np.testing.assert_allclose(*(each.predict(["fig=fruit"], verbose=0) for each in (plain, model)), atol=1e-7)
    again = train(f"init_from={whole}", name="again", **lora)
    assert any(v.numpy().any() for v in distamp.load_model(again).weights if v.name == "lora_kernel_b")

    predict(whole, "test", out := shared_path / "answers.csv")
    model.compile(sampler="greedy")
    assert rows_of(out)[35]["label"] == model.generate(f"{TEXTS[35]}=", strip_prompt=True)


def test_a_text_classifier_learns_and_labels_a_table_and_raw_strings(cluster, train, files, shared_path):
    run_dir = train(
        "optimizer={name: adamw, lr: 0.005}",
        "train.duration=20 epochs",
        "eval.every=20 epochs",
        "precision.mode=bf16",
        **recipe(files, "bert"),
    )
    assert summary_of(run_dir)["eval"]["accuracy"] == 1
    predict(run_dir, f"{files}/texts.csv", out := shared_path / "labels.csv", batch=7)
    assert [(row["text"], row["label"]) for row in rows_of(out)] == tiny_presets.texts()
    logits = distamp.load_model(run_dir).predict(TEXTS.tolist(), verbose=0)
    chances = np.exp(logits).max(axis=1) / np.exp(logits).sum(axis=1)
    np.testing.assert_allclose([float(row["probability"]) for row in rows_of(out)], chances, atol=1e-5)
    if cluster.rank == 0:
        export(run_dir, shared_path / "model", "savedmodel")
        assert (shared_path / "model/saved_model.pb").exists()


def test_a_source_of_ones_own_gives_raw_strings(train, files):
    options = recipe(files, "bert") | {"data": {"name": "fine_tuning:words"}}
    train(**options, **ONE_STEP | {"train": {"duration": "1 steps", "xla": True}})
    has_moved = (Record.before[0] != Record.after[0]).any(axis=1)  # each token's embedding
    assert has_moved[5:].tolist() == [
        word in ("fig", "iron") for words in tiny_presets.WORDS.values() for word in words
    ]


def test_a_run_on_a_preset_takes_a_new_head(train, files):
    options = {"model": {"name": "keras_hub", "preset": f"{files}/resnet"}, "batch": BATCH, **ONE_STEP}
    data = {"name": "synthetic", "size": 8, "examples": 8, "test_examples": 2}
    old = train(name="old", data=data, **options)
    trained = Record.after
    with pytest.raises(DistampError, match="head: new"):
        train(f"init_from={old}", name="refused", data=data | {"classes": 2}, **options)
    train(init_from={"path": str(old), "head": "new"}, data=data | {"classes": 2}, **options)
    assert all(map(np.array_equal, trained[:-2], Record.before[:-2], strict=True)) and Record.before[-1].shape == (2,)


def test_a_frozen_preset_keeps_its_weights_and_its_statistics(train, files):
    model = {"name": "keras_hub", "preset": f"{files}/resnet", "freeze": True, "resize": False}
    train(
        data={"name": "synthetic", "size": 8, "examples": 8, "test_examples": 2}, model=model, batch=BATCH, **ONE_STEP
    )
    has_moved = [not np.array_equal(a, b) for a, b in zip(Record.before, Record.after, strict=True)]
    assert has_moved == [False] * (len(has_moved) - 2) + [True] * 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.lora_layers=[querry]", "has no layer querry; did you mean query"),
        ("model.length=65", "at most 64 tokens"),
        ("model.preset=nowhere", "model.preset: cannot load nowhere"),
        ("model={name: mlp}", "mlp takes no strings"),
    ],
)
def test_a_wrong_preset_is_explained(train, files, override, message):
    with pytest.raises(DistampError, match=message):
        train(override, **recipe(files, "gpt", lora_rank=2))


def test_one_rank_downloads_while_the_others_wait(cluster, shared_path, monkeypatch):
    class Slow:
        @staticmethod
        def from_preset(name):
            is_cached = (shared_path / "weights").exists()
            time.sleep(0.3)
            (shared_path / "weights").touch()
            return is_cached

    monkeypatch.setenv("XDG_CACHE_HOME", str(shared_path))
    monkeypatch.setattr(load_keras_hub().models, "Slow", Slow, raising=False)
    cluster.gather("both are ready")
    assert sorted(cluster.gather(from_preset("Slow", "owner/model"))) == [False, True]
