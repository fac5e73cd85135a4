"""Every config and model, on tiny generated data."""

import math

import numpy as np
import pytest

import reference
import tiny_presets
import user_code
from distamp.cli.pack import pack
from distamp.config import load_config
from distamp.data.sources.idx import SAMPLE
from launching import ROOT, metrics_of, summary_of, weights_of
from pictures import write_folder
from stand_ins import write_cifar

RANKS = [2]
IS_SLOW = True
BRIEFLY = ("batch={per_rank: 2, reference: 4}", "train.duration=2 steps", "schedule.warmup=1 steps")
SYNTHETIC = "data={size: 64, examples: 8, test_examples: 2}"
# What makes each config small. A new config needs a line here.
SHRUNK = {
    "quickstart": ["data={name: synthetic, size: 8, test_examples: 2}"],
    "fashion_mnist": [f"data.path={SAMPLE}", "batch.per_rank=250", "model.widths=[2]"],
    "mnist": [f"data.path={SAMPLE}", "batch.per_rank=250", "model.widths=[2]"],
    "finetune_images": ["data.path={}/images", "data.size=8", "model.preset={}/resnet"],
    "finetune_text": ["data.path={}/texts.csv", "model.preset={}/bert", "model.length=16"],
    "finetune_lora": ["data.path={}/prompts.jsonl", "model.preset={}/gpt", "model.length=16"],
    "cifar10_cnn": ["data.path={}/cifar"],
    "cifar10_resnet": ["data.path={}/cifar"],
    "imagenet_resnet50": ["data.path={}/records", "data.size=32"],
    "imagenet_resnet50_lars": ["data.path={}/records", "data.size=32", "data.shuffle_block=4", "model.name=mlp"],
    "imagenet_resnet50_lars_32k": ["data.path={}/records", "data.size=32", "model.name=mlp"],
    "shakespeare_gpt": ["data.path={}/text", "data.context=8", "model.depth=1"],
    "synthetic_alexnet": [SYNTHETIC],
    "synthetic_googlenet": [SYNTHETIC, "data.size=32"],
}


@pytest.fixture(scope="module")
def files(cluster, tmp_path_factory):
    def write():
        folder = tmp_path_factory.mktemp("files")
        write_cifar(folder / "cifar")
        pack(write_folder(folder / "images"), folder / "records")  # one file, for more ranks
        (folder / "text").write_text("to be or not to be " * 20)
        return str(tiny_presets.write_all(folder))

    return cluster.on_rank_0(write)


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("configs/*.yaml"))])
def test_every_config_trains(train, files, name):
    path = ROOT / f"configs/{name}.yaml"
    assert f"configs/{name}.yaml" in path.read_text().splitlines()[0] or name == "quickstart"
    overrides = [*BRIEFLY, *(override.replace("{}", files) for override in SHRUNK[name])]
    run_dir = train(**load_config(path, overrides).model_dump(by_alias=True, exclude={"run_dir", "precision"}))
    scores = summary_of(run_dir)["eval"]
    assert math.isfinite(scores["loss"]) and metrics_of(run_dir)[0]["skipped_steps"] == 0
    if "gpt" in name:
        assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))


def test_a_stopped_run_on_image_files_goes_on_exactly(train, files):
    augment = ["resized_crop", "flip", "normalize", "mixup", "cutmix"]
    recipe = {
        "data": {"name": "image_folder", "path": f"{files}/images", "size": 8, "augment": augment},
        "model": {"name": "mlp", "hidden": []},
        "batch": {"per_rank": 2, "reference": 4},
        "optimizer": {"lr": 0.01},
    }
    whole = train(name="whole", **recipe)
    assert summary_of(whole)["eval"] | {"loss": 0} == {"loss": 0, "accuracy": 1, "examples": 6}
    assert (train(hooks=[{"name": "mishaps:Signal", "step": 5}], **recipe) / "stopped.json").exists()
    assert weights_of(train(**recipe)) == weights_of(whole)


def test_synchronised_batch_norm_equals_one_process_on_the_global_batch(cluster, train, npz, capsys):
    import keras

    x, y = reference.examples(48)
    recipe = {
        "data": npz((x, y), (x, y)),
        "model": {"name": "user_code:normed_mlp"},
        "batch": {"global": 12, "reference": 12},
        "optimizer": {"lr": 0.1, "momentum": 0},
        "schedule": {"name": "constant", "warmup": 0},
    }
    expected = user_code.normed_mlp()
    expected.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for batch in reference.stream(x, y, 12, 4):
        expected.train_on_batch(*batch)

    def error(name, *overrides):
        model = user_code.normed_mlp()
        model.load_weights(train("train.duration=4 steps", *overrides, name=name, **recipe) / "model.weights.h5")
        return max(np.abs(a - b).max() for a, b in zip(model.get_weights(), expected.get_weights(), strict=True))

    assert error("together", "train.sync_batch_norm=true", "train.xla=true") < 1e-5 < 1e-2 < error("apart")
    assert ("XLA is off" in capsys.readouterr().out) == (cluster.rank == 0)
