"""Truncated and altered files give the right data or a DistampError. With no checksum, a changed byte is other data."""

import gzip
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from distamp import DistampError
from distamp.cli.pack import pack
from distamp.data import image_files
from distamp.data.sources import cifar, idx
from distamp.data.sources.npz import load_npz
from distamp.data.sources.tfrecord import load_tfrecord
from pictures import encoded, picture, write_folder
from stand_ins import idx_file, write_cifar

RANDOM = np.random.RandomState(0)
ARRAYS = [array for _ in "ab" for array in (RANDOM.randint(256, size=(3, 2, 2), dtype="u1"), np.uint8([0, 1, 2]))]


def damaged(content):
    """Cut short, or with one byte changed. Half of the places are near an end, where headers and checksums lie."""
    last = len(content) - 1
    near_an_end = st.integers(0, min(last, 150)) | st.integers(max(last - 30, 0), last)
    places = st.sampled_from([near_an_end, st.integers(0, last)]).flatmap(lambda strategy: strategy)

    def altered(place, bits):
        return content[:place] + bytes([content[place] ^ bits]) + content[place + 1 :]

    return places.map(lambda place: content[:place]) | st.builds(altered, places, st.integers(1, 255))


def values_of(data):
    """Every byte of every input, and every label."""
    parts = [part for source in (data.train, data.test) for part in source.read(np.arange(len(source)))]
    return np.concatenate([list(b"".join(part)) if part.dtype == object else part.ravel() for part in parts])


def check(path, load, *, has_checksum):
    content, right = path.read_bytes(), values_of(load())

    @given(damaged(content))
    def right_or_refused(spoilt):
        path.write_bytes(spoilt)
        try:
            values = values_of(load())
        except DistampError as error:
            assert str(path.parent) in str(error)
            return
        is_other_data = len(spoilt) == len(content) and not has_checksum
        assert values.shape == right.shape and np.count_nonzero(values != right) <= is_other_data

    right_or_refused()


def test_tfrecord(tmp_path):
    pack(write_folder(tmp_path / "images", train=1, val=1), tmp_path / "records")
    path = tmp_path / "records/train-00000-of-00001"
    check(path, lambda: load_tfrecord(str(path.parent)), has_checksum=True)


@pytest.mark.parametrize("file", idx.FILES[:2])
@pytest.mark.parametrize("compress", [bytes, lambda content: gzip.compress(content, mtime=0)], ids=["plain", "gzip"])
def test_idx(tmp_path, file, compress):
    for name, array in zip(idx.FILES, ARRAYS, strict=True):
        (tmp_path / name).write_bytes(compress(idx_file(array)))
    check(tmp_path / file, lambda: idx.load_idx(str(tmp_path)), has_checksum=compress is not bytes)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    save(tmp_path / "a.npz", **dict(zip(("x_train", "y_train", "x_test", "y_test"), ARRAYS, strict=True)))
    check(tmp_path / "a.npz", lambda: load_npz(str(tmp_path / "a.npz")), has_checksum=True)


def test_cifar_unpacked(tmp_path):
    write_cifar(tmp_path / "batches")
    path = tmp_path / "batches/data_batch_2.bin"
    check(path, lambda: cifar.load_cifar(path=str(path.parent)), has_checksum=False)


@pytest.mark.parametrize("kind", ["gztar", "xztar"])
def test_cifar_in_its_archive(tmp_path, kind):
    write_cifar(tmp_path / "batches", "cifar100")
    archive = shutil.make_archive(tmp_path / "cifar", kind, tmp_path / "batches")
    check(Path(archive), lambda: cifar.load_cifar("cifar100", archive), has_checksum=True)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", image_files.FORMATS)
def test_images(kind):
    exif = Image.Exif()
    exif[0x0112] = 1
    content = encoded(picture(height=12, width=16), kind, exif=exif)
    right = image_files.decode(io.BytesIO(content), "")

    @given(damaged(content))
    def right_or_refused(spoilt):
        try:
            shape = image_files.plain_jpeg_shape(io.BytesIO(spoilt), "the file")
            image = image_files.decode(io.BytesIO(spoilt), "the file")
        except DistampError as error:
            assert str(error).startswith("the file is no usable image")
            return
        assert image.mode == "RGB" and shape in (None, image.size[::-1])
        if len(spoilt) < len(content) or kind == "PNG":
            assert (image.size, image.tobytes()) == (right.size, right.tobytes())

    right_or_refused()
