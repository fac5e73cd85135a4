"""Each example from the command line on 2 ranks: it learns, and after a kill it ends as if there had been none."""

import pytest

from launching import ROOT, TRAIN, fail, history_of, python, succeed, summary_of, weights_of
from mishaps import hook, hooks

pytestmark = pytest.mark.slow
# What shortens each one, and a score with the value that it must pass.
EXPECTED = {
    "distillation": (["teacher=teacher", "train.duration=2 epochs"], "accuracy", 0.75),
    "gan": (["train.duration=2 epochs"], "variety", 0.02),
    "segmentation": (["train.duration=4 epochs"], "miou", 0.9),
    "tabular": ([], "auc", 0.9),
    "tagging": (["train.duration=2 epochs"], "accuracy", 0.95),
}


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("examples/*.py"))])
def test_an_example_through_a_kill_and_a_resume(tmp_path, name):
    overrides, score, least = EXPECTED[name]
    if name == "distillation":
        succeed(python(TRAIN, "run_dir=teacher", "train.duration=2 epochs"), cwd=tmp_path)
    command = python(ROOT / f"examples/{name}.py", *overrides, "checkpoint.every=30 steps", ranks=2)
    succeed([*command, "run_dir=unbroken"], cwd=tmp_path)
    fail([*command, "run_dir=run", hooks(hook("Signal", step=100, rank=1, kind="SIGKILL"))], cwd=tmp_path)
    assert "resuming       after step " in succeed([*command, "run_dir=run"], cwd=tmp_path)
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    assert summary_of(run)["eval"][score] > least
    assert history_of(run) == history_of(unbroken)
    for model in ("generator", "critic") if name == "gan" else ("model",):
        assert weights_of(run, model) == weights_of(unbroken, model)
    if name == "tabular":
        output = succeed(
            ["distamp", "export", "run", "--format=onnx", "--out=a.onnx"],
            cwd=tmp_path,
            PYTHONPATH=str(ROOT / "examples"),
        )
        assert "as town" in output and "gives fp32 leaves, spending" in output
