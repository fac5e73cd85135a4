import hashlib
import os
import shutil

import numpy as np
import pytest

from distamp import DistampError
from distamp.data.sources import cifar
from distamp.data.sources.text import load_text
from stand_ins import serving, write_cifar

TEXT = "Käse,\nund 猫.\n" * 20


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_byte_of_a_text_is_predicted_once(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    data, content = load_text(str(tmp_path / "a.txt"), context=7, test_share=0.25), list(TEXT.encode())
    assert (data.num_outputs, data.input_shape) == (256, (7,))
    assert data.test_origin == f"the last 25% of {tmp_path}/a.txt"
    for source, part in ((data.train, content[:240]), (data.test, content[240:])):
        x, y = source.read(np.arange(len(source)))
        assert x.dtype == np.int64 and len(part) - 7 <= x.size < len(part)
        assert (x.ravel().tolist(), y.ravel().tolist()) == (part[: x.size], part[1 : x.size + 1])


def test_token_files(tmp_path):
    tokens = np.arange(50_000, 50_040, dtype=np.uint16)
    tokens.tofile(tmp_path / "train.bin")
    np.save(tmp_path / "val.npy", tokens[::-1].astype(np.int32))
    path, test_path = str(tmp_path / "train.bin"), str(tmp_path / "val.npy")
    data = load_text(path, 3, test_path, vocabulary=50_039)
    assert data.train.read(np.array([1]))[1].tolist() == [[50_004, 50_005, 50_006]]
    assert data.test.read(np.array([1]))[0].tolist() == [[50_036, 50_035, 50_034]]
    with pytest.raises(DistampError, match=r"train\.bin has the token 50039, but data\.vocabulary is 50039"):
        data.train.read(np.array([12]))
    with pytest.raises(DistampError, match=r"train\.bin: it is not text.*data\.vocabulary"):
        load_text(path, 3)
    with pytest.raises(DistampError, match=r"leaves 4 tokens for testing, too few for data\.context=4"):
        load_text(path, 4, vocabulary=60_000)


@pytest.mark.parametrize("dataset", cifar.RELEASES)
def test_cifar_unpacked_packed_and_downloaded(tmp_path, monkeypatch, dataset):
    images, labels = write_cifar(tmp_path / "files/batches", dataset)
    release = cifar.RELEASES[dataset]
    archive = tmp_path / release.archive
    shutil.make_archive(str(archive).removesuffix(".tar.gz"), "gztar", tmp_path / "files")
    with serving(tmp_path, monkeypatch) as (url, requests):
        with pytest.raises(DistampError, match="does not match the known hash"):
            cifar.load_cifar(dataset, mirror=url)
        monkeypatch.setitem(
            cifar.RELEASES, dataset, release._replace(sha256=hashlib.sha256(archive.read_bytes()).hexdigest())
        )
        for path in (tmp_path / "files", tmp_path / "files/batches", archive, None, None):
            data = cifar.load_cifar(dataset, path and str(path), url)
            assert (len(data.train), data.class_names[1]) == (len(release.train) * len(labels), "name1")
            np.testing.assert_equal(data.test.read(np.arange(len(labels))), (images, labels))
        assert len(requests) == 2
    (tmp_path / "files/batches" / release.test[0]).write_bytes(b"\0" * 4000)
    with pytest.raises(DistampError, match=rf"{release.test[0]} in .* is cut short"):
        cifar.load_cifar(dataset, str(tmp_path / "files"))


def relink(path):
    path.unlink()
    path.symlink_to("gone")


def second_folder(folder):
    shutil.copytree(folder, folder.with_name("batches (1)"))
    shutil.copy(folder / "data_batch_1.bin", folder / "data_batch_2.bin")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "data_batch_3.bin").unlink(), "has no data_batch_3.bin"),
        (lambda folder: relink(folder / "data_batch_3.bin"), "data_batch_3.bin is a dead link"),
        (lambda folder: relink(folder / "batches.meta.txt"), "batches.meta.txt is a dead link"),
        (lambda folder: os.truncate(folder / "data_batch_2.bin", 3073), "data_batch_2.bin in .* is cut short"),
        (lambda folder: os.truncate(folder / "test_batch.bin", 3073 * 10_000), "data_batch_1.bin in .* is cut short"),
        (lambda folder: os.truncate(folder / "batches.meta.txt", 20), "names 4 of 10 classes"),
        (lambda folder: shutil.copy(folder / "data_batch_1.bin", folder / "data_batch_4.bin"), "the same content"),
        (lambda folder: shutil.copy(folder / "data_batch_1.bin", folder / "test_batch.bin"), "the same content"),
        (lambda folder: shutil.copy(folder / "data_batch_1.bin", folder / "data_batch_6.bin"), "would be left out"),
        (second_folder, "two different data_batch_2.bin"),
    ],
)
def test_cifar_with_a_file_missing_or_spare_is_refused(tmp_path, spoil, message):
    write_cifar(tmp_path / "batches")
    assert cifar.load_cifar(path=str(tmp_path)).test_origin == f"test_batch.bin in {tmp_path}"
    spoil(tmp_path / "batches")
    with pytest.raises(DistampError, match=message):
        cifar.load_cifar(path=str(tmp_path))
