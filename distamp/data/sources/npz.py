"""Arrays saved with numpy.savez."""

import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np

from distamp.data.source import DataSet
from distamp.data.sources.array_inputs import Stored
from distamp.data.sources.labelled import labelled_data_set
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
    try:
        archive = np.lib.npyio.NpzFile(Path(path).expanduser().open("rb"), own_fid=True, allow_pickle=False)
    except OSError as error:
        raise DistampError(f"data.path: cannot read {path}: {error.strerror}") from None
    except _DAMAGE:
        raise DistampError(f"data.path: {path} is cut short, or was not written by numpy.savez") from None
    with archive:
        x_train, y_train, x_test, y_test = (_read(archive, path, key) for key in KEYS)
    train, test = (x_train, y_train), (x_test, y_test)
    return labelled_data_set(train, test, classes, pixel_max=pixel_max, task=task, ignore_label=ignore_label)


def _read(archive: np.lib.npyio.NpzFile, path: str, key: str) -> Stored:
    # X_train is as common as x_train.
    stored_key = key if key in archive else next((name for name in archive if name.lower() == key), None)
    if stored_key is None:
        raise DistampError(f"{path} has no {key}; it needs {', '.join(KEYS)}, and has {', '.join(archive)}")
    try:
        return Stored(np.asarray(archive[stored_key]), f"{path}: {stored_key}")
    except _DAMAGE as error:
        raise DistampError(f"{path}: {stored_key} is no readable array of numbers: {error}") from None
