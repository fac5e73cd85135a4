"""Whole programs on two stand-in GPUs."""

import re

import pytest

import cuda_log
from launching import ROOT, TINY, TRAIN, fail, metrics_of, python, succeed, summary_of

MARKS = "hooks=[{name: 'cuda_log:Marks'}]"
ERROR_LINE = re.compile(r"[EFW]\d{4} |\b(ERROR|WARNING:tensorflow|error|Traceback)\b")


@pytest.fixture
def on_gpus(tmp_path):
    return {"CUDA_VISIBLE_DEVICES": "0,1", "NULL_CUDA_LOG": str(tmp_path / "calls"), "timeout": 600}


def train(tmp_path, *overrides, script=TRAIN, ranks=2):
    return python(script, *overrides, MARKS, f"run_dir={tmp_path}/run", ranks=ranks)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_quickstart_trains_evaluates_saves_and_resumes(tmp_path, on_gpus, ranks):
    def command(steps):
        return train(tmp_path, f"batch.reference={32 * ranks}", f"train.duration={steps} steps", ranks=ranks)

    output = succeed(command(20), **on_gpus)
    assert "on GPUs with XLA" in output and not ERROR_LINE.search(output), output
    for rank in range(ranks):
        steps = cuda_log.steps_in((tmp_path / f"calls.{rank}").read_text())
        assert len(steps) == 19 and all(step.kernels for step in steps)
        assert {(step.copies_to_host, step.waits, len(step.buckets)) for step in steps} == {(0, 0, 2 * (ranks - 1))}

    output = succeed(command(30), **on_gpus)
    assert not ERROR_LINE.search(output), output
    assert len(cuda_log.steps_in((tmp_path / "calls.0").read_text())) == 29
    assert [line["step"] for line in metrics_of(tmp_path / "run") if "eval" in line] == [20, 30]
    assert summary_of(tmp_path / "run")["precision"] == "fp16"


def test_a_deterministic_run_does_without_xla(tmp_path, on_gpus):
    output = succeed(train(tmp_path, *TINY, "train.deterministic=true"), **on_gpus)
    assert "on GPUs\n" in output and not ERROR_LINE.search(output), output
    output = fail(train(tmp_path / "xla", *TINY, "train.deterministic=true", "train.xla=true"), **on_gpus)
    assert "train.xla=false" in output and "Traceback" not in output, output


@pytest.mark.parametrize("xla", [True, False])
def test_too_little_memory_gives_one_message_with_the_batch_to_try(tmp_path, on_gpus, xla):
    large = "data={name: synthetic, size: 128, examples: 2048}", "batch.per_rank=512", "model={name: cnn, hidden: 0}"
    output = fail(train(tmp_path, *large, f"train.xla={xla}"), NULL_CUDA_GB="1", **on_gpus)
    (message,) = [line for line in output.splitlines() if ERROR_LINE.search(line)]
    assert "out of memory; try batch.per_rank=256 batch.global=1024" in message


@pytest.mark.parametrize("name", ["distillation", "gan", "segmentation", "tabular", "tagging"])
def test_an_example(tmp_path, on_gpus, name):
    script = ROOT / f"examples/{name}.py"
    overrides = ["train.duration=6 steps"]
    if name == "distillation":
        teacher = train(tmp_path / "teacher", *overrides, "model={name: mlp}", ranks=None)
        succeed(teacher, CUDA_VISIBLE_DEVICES="0")
        overrides.append(f"teacher={tmp_path}/teacher/run")
    output = succeed(train(tmp_path, *overrides, script=script), **on_gpus)
    assert "on GPUs" in output and not ERROR_LINE.search(output), output
    steps = cuda_log.steps_in((tmp_path / "calls.0").read_text())
    assert steps and all(step.kernels and step.buckets for step in steps)


def test_each_kind_of_step(on_gpus):
    command = python("-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", "tests/gpu/ranks", ranks=2)
    output = succeed(command, **on_gpus | {"timeout": 1800})
    assert len(re.findall(r"\d+ passed", output)) == 2, output
