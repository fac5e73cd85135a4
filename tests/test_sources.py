import concurrent.futures
import functools
import gzip
import hashlib

import numpy as np
import pytest

from distamp import DistampError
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


def test_the_sample_is_small_and_balanced():
    data = idx.load_idx(dataset="fashion_mnist_sample")
    assert np.bincount(data.train.targets).tolist() == [700] * 10
    assert np.bincount(data.test.targets).tolist() == [200] * 10
    assert sum(path.stat().st_size for path in idx.SAMPLE.iterdir()) < 4_000_000


@pytest.fixture
def npz(tmp_path):
    def load(classes=None, **changes):
        arrays = {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS} | changes
        np.savez_compressed(tmp_path / "my.npz", **{key: array for key, array in arrays.items() if array is not None})
        return load_npz(str(tmp_path / "my.npz"), classes)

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
    with pytest.raises(DistampError, match=r"wrong checksum.*data\.path"):
        load()
    served.write_bytes(gzip.compress(IDX_LABELS))
    assert_is_the_clean_data(load())
