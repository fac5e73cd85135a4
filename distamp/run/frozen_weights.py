"""Large weights that no optimizer trains. Each is stored once, under its digest, for all checkpoints of a run."""

import contextlib
import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from distamp.data.source import Array
from distamp.run.deferred import Stored
from distamp.run.progress import Progress
from distamp.run_directory import atomically

FOLDER = "frozen"
_SMALLEST_BYTES = 2**16  # which leaves batch norm's statistics in the checkpoint


def store(checkpoints: Path, progress: Progress, arrays: Mapping[str, Stored]) -> dict[str, str]:
    """Returns the digest of each one by its key. A stored file that has been damaged is written anew."""
    trained = {key for keys in progress.trained.values() for key in keys}
    digests = {}
    for key, stored in arrays.items():
        if "/weights/" in key and key not in trained and (array := np.asarray(stored)).nbytes >= _SMALLEST_BYTES:
            digests[key] = digest = _digest_of(array)
            with contextlib.suppress(OSError, EOFError, ValueError):
                load(checkpoints, digest)
                continue
            with atomically(_path(checkpoints, digest)) as scratch:
                np.save(scratch, array, allow_pickle=False)
    return digests


def load(checkpoints: Path, digest: str) -> Array:
    path = _path(checkpoints, digest)
    with path.open("rb") as file:
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # a damaged header raises whatever Python's parser does
            raise ValueError(f"its frozen weights in {path} cannot be read: {error}") from None
    if _digest_of(array) != digest:
        raise ValueError(f"its frozen weights in {path} fail their checksum")
    return np.asarray(array)


def keep_only(checkpoints: Path, digests: Collection[str]) -> None:
    for path in (checkpoints / FOLDER).glob("*.npy"):
        if path.stem not in digests:
            path.unlink()


def _path(checkpoints: Path, digest: str) -> Path:
    return checkpoints / FOLDER / f"{digest}.npy"


def _digest_of(array: Array) -> str:
    digest = hashlib.sha256(f"{array.dtype.itemsize} {array.shape}".encode())
    digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()[:32]
