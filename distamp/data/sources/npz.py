"""Arrays saved with numpy.savez."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from distamp.data.source import DataSet
from distamp.data.sources.labelled import Stored, labelled_data_set
from distamp.errors import DistampError

KEYS = ("x_train", "y_train", "x_test", "y_test")


def load_npz(path: str, classes: int | None = None) -> DataSet:
    try:
        archive = np.lib.npyio.NpzFile(Path(path).expanduser().open("rb"), own_fid=True, allow_pickle=False)
    except OSError as error:
        raise DistampError(f"data.path: cannot read {path}: {error.strerror}") from None
    except zipfile.BadZipFile:
        raise DistampError(f"data.path: {path} is cut short, or was not written by numpy.savez") from None
    with archive:
        x_train, y_train, x_test, y_test = (_read(archive, path, key) for key in KEYS)
    return labelled_data_set((x_train, y_train), (x_test, y_test), classes)


def _read(archive: np.lib.npyio.NpzFile, path: str, key: str) -> Stored:
    # X_train is as common as x_train.
    stored_key = key if key in archive else next((name for name in archive if name.lower() == key), None)
    if stored_key is None:
        raise DistampError(f"{path} has no {key}; it needs {', '.join(KEYS)}, and has {', '.join(archive)}")
    try:
        return Stored(np.asarray(archive[stored_key]), f"{path}: {stored_key}")
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise DistampError(f"{path}: {stored_key} is no readable array of numbers: {error}") from None
