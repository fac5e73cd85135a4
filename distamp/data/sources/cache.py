"""Files that are made once, however many ranks ask at the same time. They never go into the data's own folder."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import numpy as np

from distamp.data.source import Array
from distamp.errors import DistampError

_LAYOUT = 2  # part of an index's name, so that another layout is simply built anew


class Index(NamedTuple):
    table: Array  # a row for each example. It is memory-mapped, so the ranks of a host share it.
    facts: dict[str, Any]
    stamps: dict[str, list[int]]  # of the paths whose change outdates it, each taken before that path was read


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "distamp", name)


@contextlib.contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """One process at a time. Where the file system has no locks, several do the same work, to the same end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A soft lock outlives a rank that is killed, and would block the other hosts for ever.
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), fallback_to_soft=False)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            held.enter_context(lock)
        yield


@contextlib.contextmanager
def whole_or_absent(path: Path) -> Iterator[BinaryIO]:
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def stamp_of(path: str | Path) -> list[int]:
    status = Path(path).stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def cached_index(identity: object, build: Callable[[], Index]) -> Index:
    """`identity` is all that the index depends on, apart from the content of its stamped paths."""
    path = cache_folder("indexes") / hashlib.sha256(ascii((_LAYOUT, identity)).encode()).hexdigest()[:32]
    if index := _read_if_current(path):
        return index
    try:
        with exclusively(path):
            if index := _read_if_current(path):
                return index
            index = build()
            with whole_or_absent(path) as file:
                header = [index.table.dtype.str, len(index.table), index.facts, index.stamps]
                file.writelines([json.dumps(header).encode(), b"\n", index.table.view(np.uint8).data])
    except OSError as error:
        raise DistampError(f"cannot keep an index in {path.parent}: {error.strerror}; set XDG_CACHE_HOME") from None
    return _read_if_current(path) or index


def _read_if_current(path: Path) -> Index | None:
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        dtype, rows, facts, stamps = json.loads(file.readline())
        if all(stamp_of(watched) == stamp for watched, stamp in stamps.items()):
            table = np.memmap(file, dtype, "r", file.tell(), (rows,)) if rows else np.empty(0, dtype)
            return Index(np.asarray(table), facts, stamps)
    return None
