"""Large arrays are mapped from one copy in the cache."""

import concurrent.futures
import errno
import gzip
import os
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from distamp import DistampError
from distamp.data.sources import cifar, idx, npz, shared_arrays
from distamp.data.sources.npz import load_npz
from stand_ins import idx_file, write_cifar

IMAGES = np.random.RandomState(0).randint(256, size=(50, 8, 8, 3), dtype=np.uint8)
LABELS, MASKS = np.arange(50) % 3, IMAGES[..., 0] % 3


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every array counts as large, and has several blocks."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(shared_arrays, "LARGE", 1)
    monkeypatch.setattr(shared_arrays, "BLOCK", 300)
    return tmp_path / "cache/distamp/arrays"


@pytest.fixture
def saved(tmp_path):
    def save(x=IMAGES, y=LABELS, write=np.savez):
        write(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x[:5], y_test=y[:5])
        return str(tmp_path / "a.npz")

    return save


def is_mapped(data):
    return all(isinstance(array.base, np.memmap) for array in (*data.train.arrays, *data.test.arrays))


def assert_same_as_in_memory(load, monkeypatch):
    first, second = load(), load()
    monkeypatch.setattr(shared_arrays, "LARGE", 2**40)
    monkeypatch.setattr(shared_arrays, "BLOCK", 2**40)
    plain = load()
    assert is_mapped(first) and is_mapped(second) and not is_mapped(plain)
    assert len({str((data.fingerprint(), data.describe(), data.test_origin)) for data in (first, second, plain)}) == 1


FORMS = {
    "plain": (lambda x, y: (x, y), {}),
    "fortran": (lambda x, y: (np.asfortranarray(x), np.asfortranarray(np.eye(3)[y])), {}),
    "big-endian": (lambda x, y: (x.astype(">f8"), y.astype(">i2")), {"pixel_max": 255}),
    "channels first": (lambda x, y: (x.transpose(0, 3, 1, 2).copy(), y), {}),
    "scaled": (lambda x, y: (x * np.uint16(16), y), {"pixel_max": 4095}),
    "masks": (lambda x, y: (x, x[..., 0] % 3), {"ignore_label": 255}),
    "tokens": (lambda x, y: (x.reshape(len(x), -1), x.reshape(len(x), -1) % 3), {}),
    "regression": (lambda x, y: (x, x / 255), {"task": "regression"}),
}


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("form", FORMS)
def test_a_mapped_npz_is_the_same_data(saved, monkeypatch, form, write):
    change, options = FORMS[form]
    path = saved(*change(IMAGES, LABELS), write)
    assert_same_as_in_memory(lambda: load_npz(path, **options), monkeypatch)


@pytest.mark.parametrize("form", list(FORMS)[:4])
def test_the_fingerprint_is_the_one_that_stored_runs_have(saved, form):
    change, options = FORMS[form]
    assert load_npz(saved(*change(IMAGES, LABELS)), **options).fingerprint().endswith("checksum 6fa23ddf")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_files_are_mapped(tmp_path, monkeypatch, pack):
    for name, array in zip(idx.FILES, [IMAGES[..., 0], np.uint8(LABELS)] * 2, strict=True):
        (tmp_path / name).write_bytes(pack(idx_file(array)))
    assert_same_as_in_memory(lambda: idx.load_idx(str(tmp_path)), monkeypatch)


def test_cifar_is_mapped_until_a_file_changes(tmp_path, monkeypatch):
    write_cifar(tmp_path / "batches")
    before = cifar.load_cifar(path=str(tmp_path)).fingerprint()
    batch = tmp_path / "batches/data_batch_2.bin"
    batch.write_bytes(batch.read_bytes()[:-9] + b"different")
    assert cifar.load_cifar(path=str(tmp_path)).fingerprint() != before
    assert_same_as_in_memory(lambda: cifar.load_cifar(path=str(tmp_path)), monkeypatch)


@pytest.mark.parametrize("form", FORMS)
def test_private_memory_stays_far_under_the_size_of_the_arrays(saved, monkeypatch, form):
    monkeypatch.setattr(shared_arrays, "BLOCK", 2**16)
    images, (change, options) = np.tile(IMAGES, (80, 4, 4, 1)), FORMS[form]
    path = saved(*change(images, np.tile(LABELS, 80)))
    tracemalloc.start()  # NumPy reports its allocations to it
    try:
        data = load_npz(path, **options)
        data.fingerprint()
        data.train.read(np.arange(2))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < sum(array.nbytes for array in data.train.arrays) / 10


def test_many_readers_unpack_once_into_a_private_folder(saved, cache, monkeypatch):
    path, loads, load = saved(), [], npz.labelled_data_set
    monkeypatch.setattr(npz, "labelled_data_set", lambda *args, **options: loads.append(1) or load(*args, **options))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(map(is_mapped, pool.map(load_npz, [path] * 4)))
    assert len(loads) == 1 and cache.stat().st_mode & 0o077 == 0


def test_a_changed_file_reaches_the_next_run_and_not_a_running_one(saved, cache):
    running = load_npz(saved())
    later = load_npz(path := saved(255 - IMAGES))
    os.truncate(path, 0)
    assert np.array_equal(running.train.inputs, IMAGES) and np.array_equal(later.train.inputs, 255 - IMAGES)
    assert len(list(cache.glob("*.arrays"))) == 2
    del running, later
    (cache / ".of_a_killed_writer.partial").touch()
    load_npz(saved(IMAGES // 2))
    assert len([*cache.glob("*.arrays"), *cache.glob("*.partial")]) == 1


def test_other_options_get_a_copy_of_their_own(saved):
    path = saved()
    assert [load_npz(path, classes).num_outputs for classes in (None, 7)] == [3, 7]


def test_a_copy_that_is_cut_short_is_made_again(saved, cache):
    expected = load_npz(path := saved()).fingerprint()
    os.truncate(next(cache.glob("*.arrays")), 5000)
    data = load_npz(path)
    assert is_mapped(data) and data.fingerprint() == expected


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_damage_is_named_and_not_kept(saved, cache, write):
    with open(path := saved(write=write), "r+b") as file:  # noqa: PTH123
        file.seek(5000)
        file.write(b"damage")
    with pytest.raises(DistampError, match="x_train is no readable array"):
        load_npz(path)
    assert not list(cache.glob("*.arrays"))


@pytest.mark.parametrize(("label", "message"), [(0.5, "0.5 at index 47"), (-1, "-1 at index 47")])
def test_an_error_counts_examples_across_blocks(saved, label, message):
    masks = MASKS.astype(float)
    masks[47, 3, 3] = label
    with pytest.raises(DistampError, match=message):
        load_npz(saved(y=masks))


@pytest.mark.parametrize("fault", ["cannot be made", "is nearly full", "fills up"])
def test_the_data_stays_in_memory_if_the_cache(saved, tmp_path, cache, monkeypatch, fault):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "no space left")

    if fault == "cannot be made":
        (tmp_path / "cache").touch()
    elif fault == "is nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=IMAGES.nbytes))
    else:
        monkeypatch.setattr(np, "memmap", refuse)  # after the source has been read once
        monkeypatch.setattr(os, "fsync", refuse)
    assert np.array_equal(load_npz(saved(write=np.savez_compressed)).train.inputs, IMAGES)
    assert not [*cache.glob("*.arrays"), *cache.glob("*.partial")]
