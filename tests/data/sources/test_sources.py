import concurrent.futures
import errno
import fcntl
import functools
import gzip
import hashlib
import subprocess
import sys

import numpy as np
import pytest

from distamp import DistampError
from distamp.config import Config
from distamp.data import load_data
from distamp.data.sources import idx
from distamp.data.sources.npz import load_npz
from stand_ins import serving

IMAGES = np.random.RandomState(0).randint(256, size=(6, 4, 5), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 2, 1, 0], np.uint8)
IDX_IMAGES = b"\0\0\x08\x03" + b"\0\0\0\x06\0\0\0\x04\0\0\0\x05" + IMAGES.tobytes()
IDX_LABELS = b"\0\0\x08\x01" + b"\0\0\0\x06" + LABELS.tobytes()
IDX_FILES = dict(zip(idx.FILES, [IDX_IMAGES, IDX_LABELS] * 2, strict=True))


def assert_is_the_clean_data(data):
    assert (data.num_outputs, data.input_shape) == (3, (4, 5, 1))
    for source in (data.train, data.test):
        x, y = source.read(np.arange(len(source)))
        assert x.dtype == np.uint8 and x[..., 0].tolist() == IMAGES.tolist() and y.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),
        (lambda n: n.replace("-idx", ".idx"), bytes),
    ],
)
def test_idx_files_as_people_have_them(tmp_path, rename, pack):
    for name, content in IDX_FILES.items():
        (tmp_path / rename(name)).write_bytes(pack(content))
    assert_is_the_clean_data(idx.load_idx(str(tmp_path)))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (0, None, "should be a folder that holds train-images"),
        (0, b"", "train-images-idx3-ubyte does not start as an IDX file"),
        (0, b"<html>Not found</html>", "does not start as an IDX file"),
        (0, IDX_LABELS * 2, "does not start as an IDX file of bytes with 3 axes"),
        (0, IDX_IMAGES[:-1], "fewer bytes"),
        (0, IDX_IMAGES + b"\0", "more bytes"),
        (0, IDX_IMAGES[:4] + b"\xff" * 12, "fewer bytes"),
        (0, gzip.compress(IDX_IMAGES)[:-20], "cannot read .*train-images"),
        (1, IDX_LABELS[:7] + b"\x05" + LABELS[:5].tobytes(), "has 5 labels, but .* 6 examples"),
        (
            3,
            IDX_LABELS[:-1] + b"\x09",
            "t10k-labels-idx1-ubyte has the label 9 at index 5, outside the class range 0 to 2",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_idx_file_is_named(tmp_path, file, content, message):
    for name, written in (IDX_FILES | {idx.FILES[file]: content}).items():
        if written is not None:
            (tmp_path / name).write_bytes(written)
    with pytest.raises(DistampError, match=message):
        idx.load_idx(str(tmp_path))


def test_two_forms_of_an_idx_file_must_agree(tmp_path):
    for name, content in IDX_FILES.items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    data = idx.load_idx(str(tmp_path))
    assert_is_the_clean_data(data)
    assert data.test_origin == f"{tmp_path.name}/t10k-images-idx3-ubyte"
    labels = tmp_path / idx.FILES[1]
    labels.write_bytes(IDX_LABELS[:-1] + b"\x01")
    with pytest.raises(DistampError, match=r"train-labels-idx1-ubyte and .*\.gz differ"):
        idx.load_idx(str(tmp_path))
    labels.unlink()
    labels.symlink_to("gone")
    with pytest.raises(DistampError, match="train-labels-idx1-ubyte is a dead link"):
        idx.load_idx(str(tmp_path))


def test_the_documented_import_loads_no_tensorflow():
    script = (
        "import sys; from distamp.data.idx import load_idx; "
        "print(len(load_idx(dataset='fashion_mnist_sample').test), 'tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["2000", "False"]


def test_the_sample_is_small_and_balanced():
    data = idx.load_idx(dataset="fashion_mnist_sample")
    assert np.bincount(data.train.targets).tolist() == [700] * 10
    assert np.bincount(data.test.targets).tolist() == [200] * 10
    assert sum(path.stat().st_size for path in idx.SAMPLE.iterdir()) < 4_000_000


@pytest.fixture
def npz(tmp_path):
    def load(classes=None, pixel_max=None, task="classification", ignore_label=None, x=IMAGES, y=LABELS, **changes):
        arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y} | changes
        np.savez_compressed(tmp_path / "my.npz", **{key: array for key, array in arrays.items() if array is not None})
        return load_npz(str(tmp_path / "my.npz"), classes, pixel_max, task, ignore_label)

    return load


@pytest.mark.parametrize(
    "changes",
    [
        {"y_train": LABELS[:, None], "y_test": np.eye(3)[LABELS]},
        {"y_train": LABELS.astype(np.float64), "y_test": LABELS.astype(">i4")},
        {"x_train": None, "X_train": np.asfortranarray(IMAGES), "x_test": IMAGES[..., None]},
    ],
)
def test_arrays_as_people_save_them(npz, changes):
    assert_is_the_clean_data(npz(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_test": None}, "my.npz has no x_test"),
        ({"y_train": LABELS.astype(int) - 1}, "my.npz: y_train has the label -1 at index 0"),
        ({"y_test": LABELS + 1}, "my.npz: y_test has the label 3 at index 2"),
        ({"classes": 2}, "y_train has the label 2 .* data.classes is 2"),
        ({"y_train": LABELS.astype(int) * 10**9}, "y_train has the label 1000000000"),
        ({"y_train": LABELS / 2}, "y_train has the label 0.5 at index 1"),
        ({"y_train": LABELS * np.nan}, "y_train has the label nan"),
        ({"y_train": np.ones((6, 3))}, "should be one-hot"),
        ({"y_train": LABELS.astype(str)}, "y_train should hold numbers"),
        ({"y_train": LABELS.astype(object)}, "y_train is no readable array"),
        ({"x_test": IMAGES / 255}, "x_test holds examples in float32"),
        ({"x_test": IMAGES[:0], "y_test": LABELS[:0]}, "x_test holds no examples"),
    ],
)
def test_wrong_arrays_are_named(npz, changes, message):
    with pytest.raises(DistampError, match=message):
        npz(**changes)


PHOTOS = np.random.RandomState(0).randint(256, size=(6, 8, 8, 3), dtype=np.uint8)
MASKS = PHOTOS[..., 0] % 3
TOKENS = np.arange(42).reshape(6, 7) % 11
FEATURES = np.random.RandomState(0).normal(size=(6, 4))


def changed(array, place, value):
    array = array.astype(np.result_type(array, np.asarray(value)))
    array[place] = value
    return array


@pytest.mark.parametrize(
    "clean", [PHOTOS, PHOTOS[..., :1], PHOTOS[:, :, :5], PHOTOS[:, :4, :4], PHOTOS / np.float32(255)]
)
def test_channels_first_become_channels_last(npz, clean):
    for stored in (clean, clean.transpose(0, 3, 1, 2)):
        data = npz(x=stored)
        np.testing.assert_array_equal(data.train.inputs, clean, strict=True)
        assert data.test_origin.endswith("my.npz: x_test")


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint16])
@pytest.mark.parametrize("images", [PHOTOS, PHOTOS[..., 0]])
def test_images_from_0_to_255_in_another_type_need_their_scale(npz, images, dtype):
    with pytest.raises(DistampError, match=r"x_train looks like .* images.*data\.pixel_max=255"):
        npz(x=images.astype(dtype))
    scaled, kept = (npz(x=images.astype(dtype), pixel_max=white).train.inputs for white in (255, 1))
    np.testing.assert_array_equal(scaled, npz(x=images).train.inputs, strict=True)
    assert kept.dtype != np.uint8 and kept.tolist() == images.tolist()


def test_a_model_of_the_users_own_gets_float_images_as_they_are(tmp_path):
    np.savez(tmp_path / "my.npz", x_train=PHOTOS * 1.0, x_test=PHOTOS * 1.0, y_train=LABELS, y_test=LABELS)

    def load(model):
        config = Config.model_validate({"data": {"name": "npz", "path": str(tmp_path / "my.npz")}, "model": model})
        return load_data(config.data)

    assert load({"name": "user_code:Subclassed"}).train.inputs.tolist() == PHOTOS.tolist()
    for built_in in ("cnn", "keras.applications:MobileNetV2"):
        with pytest.raises(DistampError, match=r"data\.pixel_max=255"):
            load({"name": built_in})


def test_deep_images_are_scaled_by_their_white(npz):
    images = PHOTOS.astype(np.uint16) * 16
    with pytest.raises(DistampError, match=r"data\.pixel_max=4095"):
        npz(x=images)
    with pytest.raises(DistampError, match=r"up to 4080, but data\.pixel_max is 255"):
        npz(x=images, pixel_max=255)
    np.testing.assert_allclose(npz(x=images, pixel_max=4095).test.inputs, images / 4095, rtol=1e-6)


@pytest.mark.parametrize(
    "inputs", [TOKENS * 20, (TOKENS * 20).reshape(6, 7, 1), PHOTOS - 127.5, PHOTOS[:, :3, :3, [0] * 9] / 2]
)
def test_other_inputs_stay_as_they_are(npz, inputs):
    np.testing.assert_array_equal(npz(x=inputs).train.inputs, inputs)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("key", ["x_train", "x_test", "y_train", "y_test"])
def test_a_value_that_is_not_finite_is_named(npz, key, value):
    with pytest.raises(DistampError, match=rf"my\.npz: {key} has the value \S+ in the example at index 4"):
        npz(x=FEATURES, y=FEATURES, task="regression", **{key: changed(FEATURES, (4, 2), value)})


@pytest.mark.parametrize(
    ("task", "targets", "outputs"),
    [
        ("regression", FEATURES[:, 0], 1),
        ("regression", FEATURES[:, :1], 1),
        ("regression", LABELS, 1),
        ("regression", PHOTOS / 255, 3),
        ("my:Task", FEATURES, 4),
        ("my:Task", LABELS - 1.0, 1),
        ("my:Task", TOKENS % 2, 7),
    ],
)
def test_targets_that_are_no_classes_stay_floats(npz, task, targets, outputs):
    data = npz(x=PHOTOS, y=targets, task=task)
    np.testing.assert_array_equal(data.test.targets, targets.astype(np.float32), strict=True)
    assert data.num_outputs == outputs


@pytest.mark.parametrize("labels", [LABELS, LABELS.astype(float), np.eye(3)[LABELS]])
def test_an_imported_task_still_gets_classes(npz, labels):
    assert_is_the_clean_data(npz(y=labels, task="my:Task"))


@pytest.mark.parametrize(
    ("inputs", "stored", "labels", "input_shape"),
    [
        (PHOTOS, MASKS, MASKS, (8, 8, 3)),
        (PHOTOS, MASKS[..., None], MASKS, (8, 8, 3)),
        (PHOTOS, np.eye(3)[MASKS], MASKS, (8, 8, 3)),
        (PHOTOS, MASKS == 1, MASKS == 1, (8, 8, 3)),
        (PHOTOS[..., 0], MASKS, MASKS, (8, 8, 1)),
        (PHOTOS[..., 0] / 255, MASKS[..., None], MASKS, (8, 8, 1)),
        (PHOTOS.transpose(0, 3, 1, 2), MASKS[:, None], MASKS, (8, 8, 3)),
        (PHOTOS.transpose(0, 3, 1, 2), MASKS, MASKS, (8, 8, 3)),
        (TOKENS, TOKENS % 3, TOKENS % 3, (7,)),
        (TOKENS.astype(np.uint8), TOKENS % 2, TOKENS % 2, (7,)),
        (np.eye(11)[TOKENS], TOKENS % 3, TOKENS % 3, (7, 11)),
        (TOKENS[:, :3], np.eye(3, dtype=int)[LABELS], LABELS, (3,)),
    ],
)
def test_a_label_at_each_pixel_or_token(npz, inputs, stored, labels, input_shape):
    data = npz(x=inputs, y=stored)
    assert data.test.targets.dtype.kind == "i" and data.test.targets.tolist() == labels.tolist()
    assert (data.num_outputs, data.input_shape) == (labels.max() + 1, input_shape)
    assert len(input_shape) > 1 or data.train.inputs.dtype == np.int64


@pytest.mark.parametrize("ignored", [255, -100])
@pytest.mark.parametrize(("inputs", "labels"), [(PHOTOS, MASKS), (TOKENS, TOKENS % 3), (IMAGES, LABELS)])
def test_the_ignored_label_is_no_class(npz, inputs, labels, ignored):
    labels = changed(labels, 4, ignored)
    data = npz(x=inputs, y=labels, ignore_label=ignored)
    assert data.num_outputs == 3 and data.train.targets.tolist() == labels.tolist()
    with pytest.raises(DistampError, match=rf"y_train has the label {ignored} at index 4.*task\.ignore_label"):
        npz(x=inputs, y=labels, classes=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": changed(MASKS, 4, 255)}, r"set task\.ignore_label=255"),
        ({"y": MASKS[:, :4]}, "or have a label for each pixel"),
        ({"y": MASKS, "y_test": LABELS}, "y_test has shape"),
        ({"y": FEATURES[:, 0]}, r"task\.name=regression"),
        ({"y": FEATURES, "y_test": FEATURES[:, :2], "task": "regression"}, r"y_test holds .* shape \(2,\)"),
        ({"y": FEATURES, "task": "regression", "classes": 4}, r"remove data\.classes"),
    ],
)
def test_targets_that_do_not_fit_are_refused(npz, options, message):
    with pytest.raises(DistampError, match=message):
        npz(x=PHOTOS, **options)


def test_a_file_that_is_no_archive(tmp_path):
    np.save(tmp_path / "one.npy", IMAGES)
    with pytest.raises(DistampError, match=r"not written by numpy\.savez"):
        load_npz(str(tmp_path / "one.npy"))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server of the four files, which stand in for Fashion-MNIST's."""
    monkeypatch.setattr(idx, "FASHION_MNIST", {n: hashlib.sha256(c).hexdigest() for n, c in IDX_FILES.items()})
    for name, content in IDX_FILES.items():
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    with serving(tmp_path, monkeypatch) as (url, requests):
        yield functools.partial(idx.load_idx, None, "fashion_mnist", url), requests


def test_many_readers_download_once(mirror):
    load, requests = mirror
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for future in [pool.submit(load) for _ in range(6)]:
            assert_is_the_clean_data(future.result())
    assert len(requests) == 4


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, tmp_path):
    load, _ = mirror
    served = tmp_path / f"{idx.FILES[1]}.gz"
    served.write_bytes(gzip.compress(IDX_LABELS[:-1] + b"\x01"))
    with pytest.raises(DistampError, match=r"does not match the known hash.*data\.path"):
        load()
    served.write_bytes(gzip.compress(IDX_LABELS))
    assert_is_the_clean_data(load())


def test_a_damaged_file_in_the_cache_is_fetched_again(mirror, tmp_path):
    load, requests = mirror
    load()
    (tmp_path / "cache/distamp/fashion_mnist" / idx.FILES[1]).write_bytes(IDX_LABELS[:-1] + b"\x01")
    assert_is_the_clean_data(load())
    assert len(requests) == 5


def test_a_mirror_may_be_a_folder(mirror, tmp_path):
    assert_is_the_clean_data(idx.load_idx(None, "fashion_mnist", tmp_path.as_uri()))


def test_a_file_that_the_mirror_lacks_is_one_error(mirror, tmp_path):
    (tmp_path / f"{idx.FILES[2]}.gz").unlink()
    with pytest.raises(DistampError, match=r"cannot download fashion_mnist from http.*404"):
        mirror[0]()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_downloads_work_on_a_file_system_without_locks(mirror, monkeypatch, number):
    attempts = []

    def refuse(*arguments):
        attempts.append(arguments)
        raise OSError(number, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(mirror[0]) for _ in range(4)]:
            assert_is_the_clean_data(future.result())
    assert attempts
