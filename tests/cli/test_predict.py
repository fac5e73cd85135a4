"""`distamp predict`, `distamp.load_model` and an export for images of any size, on one run on image files."""

import csv
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import distamp
from distamp import DistampError
from distamp.cli.export import export
from distamp.cli.predict import predict
from launching import TRAIN, python, run, succeed, summary_of
from pictures import encoded, picture, write_files, write_folder

pytestmark = pytest.mark.xdist_group("predict")
CLASSES = ("=cat", "dog", "owl")
SIZES = [(48, 64), (200, 90), (33, 37), (9, 400), (150, 150), (5, 5), (300, 310)]
WITHOUT_HOROVOD = """
import sys
sys.modules.update(horovod=None, mpi4py=None)
import distamp.cli
distamp.load_model(run_dir := sys.argv[1])
sys.argv[1:] = ["export", run_dir, "--format", "savedmodel", "--out", "model"]
distamp.cli.main()
sys.argv[1:] = ["predict", run_dir, "photos", "--out", "alone.csv", "--batch", "2"]
distamp.cli.main()
"""


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    data = f"name: image_folder, path: {write_folder(folder / 'images', CLASSES)}, size: 8"
    recipe = ["model={name: mlp, hidden: []}", "batch={per_rank: 5, reference: 5}", "optimizer.lr=0.003"]
    recipe += [f"data={{{data}, augment: {{center_crop: 0.5, normalize: true}}}}", "precision.mode=fp32"]
    succeed(python(TRAIN, *recipe, f"run_dir={folder}/run"), XDG_CACHE_HOME=str(folder))
    return folder / "run"


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def chances_of(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def test_a_split_gets_the_scores_of_the_runs_own_evaluation(run_dir, tmp_path):
    predict(run_dir, "test", tmp_path / "test.csv", batch=4)
    rows, scores = rows_of(tmp_path / "test.csv"), summary_of(run_dir)["eval"]
    assert [row["file"].split("/")[-2:] for row in rows] == [[c, f"{n}.jpg"] for c in CLASSES for n in (5, 6)]
    assert scores["accuracy"] == 1 and [row["label"] for row in rows[::2]] == ["'=cat", "dog", "owl"]
    assert -np.log([float(row["probability"]) for row in rows]).mean() == pytest.approx(scores["loss"], abs=1e-5)


def test_load_model_needs_neither_the_data_nor_the_checkpoints(run_dir, tmp_path):
    copy = shutil.copytree(run_dir, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    model, image = distamp.load_model(copy, overrides=["data.path=gone"]), picture(1, 16, 16)
    image.save(tmp_path / "a.png")
    predict(run_dir, str(tmp_path / "a.png"), tmp_path / "a.csv")
    pixels = (np.asarray(image)[4:12, 4:12] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    (row,) = rows_of(tmp_path / "a.csv")
    assert float(row["probability"]) == pytest.approx(chances_of(model(pixels[None]).numpy()).max(), abs=1e-5)


def test_damaged_files_cost_only_their_own_labels_without_horovod_and_on_ranks(run_dir, tmp_path):
    whole = encoded(picture())
    good = {name: encoded(picture(n)) for n, name in enumerate(["=1+1.jpg", 'a,"b".JPG', "sub/é.jpg", "z.jpg"])}
    bad = {"cut.jpg": whole[:-200], "empty.png": b"", "scrambled.jpg": whole[:700] + b"\xff\xc4\0\0" + whole[700:]}
    photos = write_files(tmp_path / "photos", good | bad | {"notes.txt": b"", "._z.jpg": b""})
    (photos / "gone.jpg").symlink_to("nowhere")
    (photos / "sub/up").symlink_to("..")
    status, output = run([sys.executable, "-c", WITHOUT_HOROVOD, run_dir], cwd=tmp_path)
    assert status == 1 and "error: 4 of them could not be read" in output and "labelled 0 of 8" in output, output
    assert all(f"photos/{name}" in output for name in [*bad, "gone.jpg"]) and (tmp_path / "model").exists()
    labelled = {row["file"]: bool(row["label"]) for row in rows_of(tmp_path / "alone.csv")}
    names = sorted([*good, *bad, "gone.jpg"])
    assert list(labelled.items()) == [(name.replace("=", "./="), name in good) for name in names]

    arguments = ["predict", run_dir, "photos", "--out", "ranks.csv", "--batch", "2"]
    status, output = run(["horovodrun", "-np", "3", "distamp", *arguments], cwd=tmp_path)
    assert status != 0 and output.count("cut.jpg") == 1, output
    assert (tmp_path / "ranks.csv").read_bytes() == (tmp_path / "alone.csv").read_bytes()


@pytest.mark.parametrize(("kind", "always_crop"), [("onnx", False), ("savedmodel", True)])
def test_an_export_takes_images_of_any_size(run_dir, tmp_path, kind, always_crop):
    import onnxruntime
    import tensorflow as tf

    random = np.random.RandomState(0)
    images = [
        np.asarray(picture(n, *size)) // 2 + random.randint(128, size=(*size, 3), dtype=np.uint8)
        for n, size in enumerate([*SIZES, (8, 8)])
    ]
    write_files(tmp_path / "photos", {f"{n}.png": encoded(Image.fromarray(x), "PNG") for n, x in enumerate(images)})
    predict(run_dir, str(tmp_path / "photos"), tmp_path / "a.csv")
    export(run_dir, tmp_path / "model", kind, always_crop=always_crop)
    if kind == "onnx":
        session = onnxruntime.InferenceSession(tmp_path / "model")
        logits = [session.run(None, {"inputs": image[None]})[0] for image in images]
    else:
        model = tf.saved_model.load(str(tmp_path / "model"))
        logits = [model.serve(image[None])["logits"].numpy() for image in images]
    expected = [float(row["probability"]) for row in rows_of(tmp_path / "a.csv")]
    if not always_crop:  # an image of the run's size counts as cropped already
        pixels = (images[-1] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        expected[-1] = chances_of(distamp.load_model(run_dir)(pixels[None]).numpy()).max()
    np.testing.assert_allclose(chances_of(np.concatenate(logits)).max(axis=1), expected, atol=3e-3)


def test_predict_replaces_only_predictions_and_names_a_wrong_input(run_dir, tmp_path):
    (out := tmp_path / "mine.csv").write_text("text,label\n")
    with pytest.raises(DistampError, match="holds no predictions"):
        predict(run_dir, "test", out)
    out.write_text("file,label,probability\n")
    for name, message in [("tset", "there is no tset"), (str(tmp_path), "holds no images")]:
        with pytest.raises(DistampError, match=message):
            predict(run_dir, name, out)
    predict(run_dir, "train", out)
    assert len(rows_of(out)) == 15 and list(tmp_path.iterdir()) == [out]
