"""Arrays saved with numpy.savez."""

import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np

from distamp.data.source import Array, DataSet
from distamp.data.sources.array_inputs import Stored
from distamp.data.sources.labelled import labelled_data_set
from distamp.data.sources.shared_arrays import read_bytes, shared
from distamp.errors import DistampError

KEYS = ("x_train", "y_train", "x_test", "y_test")
_DAMAGE = (OSError, ValueError, RuntimeError, EOFError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error)


def load_npz(
    path: str,
    classes: int | None = None,
    pixel_max: float | None = None,
    task: str = "classification",
    ignore_label: int | None = None,
) -> DataSet:
    """`task` is the task's name, and `ignore_label` a label that it skips."""
    file = Path(path).expanduser()
    try:
        archive = zipfile.ZipFile(file)
    except OSError as error:
        raise DistampError(f"data.path: cannot read {path}: {error.strerror}") from None
    except _DAMAGE:
        raise DistampError(f"data.path: {path} is cut short, or was not written by numpy.savez") from None

    def load() -> DataSet:
        x_train, y_train, x_test, y_test = (_read(archive, path, key) for key in KEYS)
        train, test = (x_train, y_train), (x_test, y_test)
        return labelled_data_set(train, test, classes, pixel_max=pixel_max, task=task, ignore_label=ignore_label)

    with archive:
        checksums = [member.CRC for member in archive.infolist()]  # they show a change that a coarse clock misses
        size = sum(member.file_size for member in archive.infolist())
        return shared(("npz", path, checksums, classes, pixel_max, task, ignore_label), [file], load, size)


def _read(archive: zipfile.ZipFile, path: str, key: str) -> Stored:
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    # X_train is as common as x_train.
    stored_key = key if key in members else next((name for name in members if name.lower() == key), None)
    if stored_key is None:
        raise DistampError(f"{path} has no {key}; it needs {', '.join(KEYS)}, and has {', '.join(members)}")
    try:
        return Stored(_array_in(archive, members[stored_key]), f"{path}: {stored_key}")
    except _DAMAGE as error:
        raise DistampError(f"{path}: {stored_key} is no readable array of numbers: {error}") from None


def _array_in(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    npy = np.lib.format
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds Python objects, which are never unpickled")
        content = read_bytes(file, member.file_size)  # to its end, where zipfile verifies the checksum
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"its {len(content)} bytes do not fit the shape {shape} in its header")
    return np.ndarray(shape, dtype, content, order="F" if is_fortran else "C")
