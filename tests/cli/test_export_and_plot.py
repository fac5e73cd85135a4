"""`distamp export` and `distamp plot`, on one real run. That run is also the one on a terminal."""

import contextlib
import json
import os
import pty
import shutil
import sys
import textwrap
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from distamp import DistampError
from distamp.cli.export import export
from distamp.cli.plot import plot
from distamp.cli.predict import predict
from distamp.data.sources.idx import load_idx
from distamp.models import BUILT_INS
from distamp.run import checkpoint_files
from launching import ROOT, TINY, TRAIN, fail, python, started, succeed, summary_of

pytestmark = pytest.mark.xdist_group("export")
RECIPE = (
    "model={widths: [4], hidden: 512}",
    "data.augment.normalize={mean: 0.3, std: 0.4}",
    "train={duration: 1 epochs, ema: 0.9, deterministic: true, autotune: false}",
    "precision={mode: fp32, tf32: false}",
    "log.every=40 steps",
    "eval.every=90 steps",
)
ELSEWHERE = """
    import json, sys
    sys.modules.update(distamp=None, horovod=None, mpi4py=None)
    import numpy, onnxruntime, tensorflow as tf
    x, y = numpy.load("test.npz").values()
    results = {}
    for name in sys.argv[1:]:
        if name.startswith("onnx"):
            session = onnxruntime.InferenceSession(name)
            names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
            predict = lambda x: session.run(["logits"], {"inputs": x})[0]
        else:
            model = tf.saved_model.load(name)
            names = [each.decode() for each in model.class_names.numpy()]
            predict = lambda x: model.signatures["serving_default"](inputs=tf.constant(x))["logits"]
        logits = numpy.concatenate([predict(part) for part in numpy.split(x, [1, 8])])
        results[name] = [(logits.argmax(axis=1) == y).mean(), names[-1]]
    json.dump(results, open("results.json", "w"))
"""


def on_a_terminal(command):
    (ours, theirs), screen = pty.openpty(), b""
    with started(command, output=theirs, TERM="xterm", COLUMNS="200") as job:
        os.close(theirs)
        with contextlib.suppress(OSError):  # at the end
            while chunk := os.read(ours, 4096):
                screen += chunk
        assert job.wait() == 0, screen
    os.close(ours)
    return screen.decode()


@pytest.fixture(scope="module")
def run_and_screen(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("export") / "_run $1$"
    return run_dir, on_a_terminal(python(TRAIN, *RECIPE, f"run_dir={run_dir}"))


@pytest.fixture
def run_dir(run_and_screen):
    return run_and_screen[0]


def test_a_terminal_gets_a_live_bar_and_its_cursor_back(run_and_screen):
    screen = run_and_screen[1]
    assert "━" in screen and "step 40/219" in screen
    assert screen.rindex("\x1b[?25h") > screen.rindex("\x1b[?25l")
    assert "tensorflow" not in screen.lower() and "cuda" not in screen.lower()


@pytest.mark.slow
def test_local_sh_shows_the_live_bar_and_no_tags(tmp_path):
    command = [ROOT / "launch/local.sh", *TINY, "train.duration=1 epochs", "log.every=2 steps"]
    screen = on_a_terminal([*command, f"run_dir={tmp_path}/run"])
    assert "━" in screen and "step 4/6" in screen and "<stdout>" not in screen
    assert summary_of(tmp_path / "run")["world_size"] == 2


def test_each_export_keeps_the_accuracy_without_distamp(run_dir, tmp_path):
    output = succeed(["distamp", "export", run_dir, "--format", "onnx", "--out", "onnx-fp32"], cwd=tmp_path)
    assert output.startswith("wrote onnx-fp32") and "largest difference from the trained model" in output
    for kind, dtype in (("onnx", "fp16"), ("savedmodel", "fp32"), ("savedmodel", "fp16")):
        export(run_dir, tmp_path / f"{kind}-{dtype}", kind, dtype)
    sizes = {p.name: sum(f.stat().st_size for f in [p, *p.rglob("*")] if f.is_file()) for p in tmp_path.iterdir()}
    for kind in ("onnx", "savedmodel"):
        assert sizes[f"{kind}-fp16"] / sizes[f"{kind}-fp32"] == pytest.approx(0.5, abs=0.03)

    np.savez(tmp_path / "test.npz", *load_idx().test.read(np.arange(2000)))
    succeed(python("-c", textwrap.dedent(ELSEWHERE), *sizes), cwd=tmp_path)
    accuracy = summary_of(run_dir)["eval"]["accuracy"]
    expected = {name: [pytest.approx(accuracy, abs=0.002), "Ankle boot"] for name in sizes}
    assert len(sizes) == 4 and accuracy > 0.75 and json.loads((tmp_path / "results.json").read_text()) == expected


def test_a_model_of_grey_arrays_labels_larger_colour_files_alike(run_dir, tmp_path):
    for n, pixels in enumerate(load_idx().test.read(np.arange(20))[0]):
        Image.fromarray(pixels.repeat(2, 0).repeat(2, 1).repeat(3, 2)).save(tmp_path / f"{n:02}.png")
    rows = {}
    for inputs in ("test", str(tmp_path)):
        predict(run_dir, inputs, tmp_path / "labels.csv", batch=20)
        rows[inputs] = [line.split(",")[1:] for line in (tmp_path / "labels.csv").read_text().splitlines()]
    assert len(rows["test"]) == 2001 and rows[str(tmp_path)] == rows["test"][:21]


def test_last_best_and_averaged_weights_also_without_the_data(run_dir, tmp_path, capsys):
    import tensorflow as tf

    copy = shutil.copytree(run_dir, tmp_path / "run", symlinks=True)
    first, *_, last = sorted(copy.glob("checkpoints/examples-*"))
    (copy / "checkpoints/best.npz").unlink()
    (copy / "checkpoints/best.npz").symlink_to(first.name)
    kernels = {}
    for weights in ("last", "ema", "best"):
        export(copy, tmp_path / weights, "savedmodel", weights=weights, overrides=["data.path=gone"])
        kernels[weights] = tf.saved_model.load(str(tmp_path / weights)).kept[0].numpy()
    output = capsys.readouterr().out
    assert "averaged weights of step 90" in output and "random inputs, since the data is not here" in output
    model = BUILT_INS["cnn"]((28, 28, 1), 10, widths=[4], hidden=512)
    model.load_weights(run_dir / "model.weights.h5")
    np.testing.assert_array_equal(kernels["ema"], model.get_weights()[0])
    np.testing.assert_array_equal(kernels["last"], checkpoint_files.read(last).arrays["model/weights/0"])
    assert len({kernel.tobytes() for kernel in kernels.values()}) == 3


def test_an_export_that_is_wrong_is_not_kept(run_dir, tmp_path):
    copy = shutil.copytree(run_dir, tmp_path / "run", symlinks=True)
    snapshot = checkpoint_files.read_newest(copy / "checkpoints")
    snapshot.arrays["model/weights/0"] = np.asarray(snapshot.arrays["model/weights/0"]) * 1e6  # beyond fp16
    checkpoint_files.write(copy / "checkpoints", snapshot, keep=1)
    with pytest.raises(DistampError, match="not kept; the model needs --dtype fp32"):
        export(copy, tmp_path / "model", "savedmodel", "fp16", "last")
    assert list(tmp_path.iterdir()) == [copy]
    with pytest.raises(DistampError, match="exists already"):
        export(run_dir, copy, "onnx")


def test_onnx_takes_a_mean_in_fp16_which_keras_hands_to_xla(run_dir, tmp_path):
    succeed(
        python(TRAIN, *TINY, "model={name: 'user_code:pooled'}", "train.duration=1 steps", f"run_dir={tmp_path}/run")
    )
    export(tmp_path / "run", tmp_path / "model.onnx", "onnx", "fp16")
    assert (tmp_path / "model.onnx").exists()


def test_a_run_of_format_1_exports(run_dir, tmp_path):
    export(ROOT / "tests/fixtures/format-1", tmp_path / "model.onnx", "onnx")
    assert (tmp_path / "model.onnx").exists()


def test_plots_of_a_finished_and_a_live_run(run_dir, tmp_path, monkeypatch):
    from matplotlib import rcParams

    (live := tmp_path / "live").mkdir()
    lines = (run_dir / "metrics.jsonl").read_text().splitlines(keepends=True)
    (live / "metrics.jsonl").write_text("".join(lines[:3]) + lines[3][:20])
    succeed(["distamp", "plot", run_dir, live], cwd=tmp_path, PYTHONPATH="")
    colours = {colour[:3] for _, colour in Image.open(tmp_path / "plot.png").getcolors(2**24)}
    assert colours >= {(31, 119, 180), (255, 127, 14)}

    monkeypatch.setitem(rcParams, "svg.fonttype", "none")
    plot([run_dir], tmp_path / "a.svg")
    texts = set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert texts >= {"training loss", "test accuracy", "learning rate", "loss scale", "examples a second", "_run $1$"}
    with pytest.raises(DistampError, match=r"no lines in metrics\.jsonl"):
        plot([tmp_path], tmp_path / "b.png")


@pytest.mark.parametrize(
    ("missing", "arguments"), [("matplotlib", "plot ."), ("tf2onnx", "export . --format onnx --out model")]
)
def test_a_missing_extra_is_named(tmp_path, missing, arguments):
    script = f"import sys, distamp.cli; sys.modules['{missing}'] = None; distamp.cli.main()"
    output = fail([sys.executable, "-c", script, *arguments.split()], cwd=tmp_path)
    assert output.startswith(f"error: this needs {missing}; run `pip install '")
    assert f"'{missing}>=" in output
