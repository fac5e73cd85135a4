"""train.py, and the manual's examples, from the command line."""

import json
import re
import textwrap

import pytest

from launching import ROOT, TINY, TRAIN, metrics_of, python, succeed, summary_of, weights_of
from pictures import write_folder


@pytest.mark.slow
def test_the_quickstart_learns_and_8_ranks_land_near_1(tmp_path):
    output = succeed(python(TRAIN), cwd=tmp_path, timeout=600)
    (run_dir,) = tmp_path.glob("runs/quickstart-*")
    assert output.startswith("global batch") and "warning" not in output.lower()
    succeed(python(TRAIN, "run_dir=eight", ranks=8), cwd=tmp_path, timeout=600)
    one, eight = summary_of(run_dir), summary_of(tmp_path / "eight")
    assert (eight["world_size"], eight["learning_rate"]) == (8, 8 * one["learning_rate"])
    assert one["eval"]["accuracy"] > 0.85
    assert abs(one["eval"]["accuracy"] - eight["eval"]["accuracy"]) <= 0.015


def test_the_same_command_twice_gives_the_same_bits_also_when_profiled(tmp_path):
    """Under Gloo. Under MPI it follows from a killed run's ending as an unbroken one does."""
    recipe = (*TINY, "model={widths: [8], dropout: 0.2}", "data.augment=[flip, crop]", "precision.mode=fp16")
    for name, hooks in (("a", "[]"), ("b", "[{name: profiler, after: 4, steps: 2}]")):
        succeed(python(TRAIN, *recipe, f"run_dir={name}", f"hooks={hooks}", ranks=3, launcher=["--gloo"]), cwd=tmp_path)
    (profile,) = tmp_path.glob("b/tensorboard/plugins/profile/*/*.xplane.pb")
    assert b"HorovodAllreduce" in profile.read_bytes()
    timeline = json.loads((tmp_path / "b/timeline.json").read_text())
    assert any("bucket0" in event.get("args", {}).get("name", "") for event in timeline)
    assert weights_of(tmp_path / "a") == weights_of(tmp_path / "b")
    assert metrics_of(tmp_path / "a")[-1] == metrics_of(tmp_path / "b")[-1]
    assert summary_of(tmp_path / "a")["world_size"] == 3


def write_examples(page, folder):
    """Writes each code block of a page whose first line names a file."""
    blocks = re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    for name, code in blocks:
        (folder / name).write_text(code)
    return [name for name, _ in blocks]


def test_the_manuals_own_model_data_task_and_hook(tmp_path):
    write_examples("extending.md", tmp_path)
    succeed(python(TRAIN, "mine.yaml", "run_dir=run", ranks=2), cwd=tmp_path)
    assert summary_of(tmp_path / "run")["eval"]["absolute_error"] < 0.15


@pytest.mark.slow
def test_the_manuals_library_examples(tmp_path):
    names = write_examples("library.md", tmp_path)
    assert len(names) == 2
    script = f"import runpy\nfor name in {names}: runpy.run_path(name)"
    accuracies = re.findall(r"accuracy (\d\.\d+)", succeed(python("-c", script, ranks=2), cwd=tmp_path))
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 0.75


def test_batches_arrive_on_the_device(tmp_path):
    script = """
        import numpy, tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        from distamp.config.schema import Augment
        from distamp.data import ArraySource, DataSet
        from distamp.data.sources.image_folder import load_image_folder
        from distamp.data.pipeline import Feed, Shard
        source = ArraySource(numpy.zeros((9, 2, 2, 1), "uint8"), numpy.arange(9))
        for data in (DataSet(source, source, 9), load_image_folder(".", size=4)):
            feed = Feed(data, Augment(), Shard(0, 1, 5), "/CPU:1")
            for batch in (*feed.training(seed=0, batches=1), *(batch for batch, _ in feed.evaluation())):
                parts = batch.inputs, batch.targets, batch.indices
                print("arrived", batch.inputs.dtype.name, *(part.backing_device[-5:] for part in parts))
    """
    output = succeed(python("-c", textwrap.dedent(script)), cwd=write_folder(tmp_path))
    assert re.findall("arrived (.*)", output) == ["uint8 CPU:1 CPU:1 CPU:1"] * 6
