"""Large arrays lie in the cache and are memory-mapped, so the ranks of a host share one copy.

The user's own file is never mapped: overwriting it would change a run's data, and truncating it would kill the run.
Where the cache cannot take an array, it stays in the process's memory.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from distamp.data.source import Array, ArraySource, DataSet
from distamp.data.sources.cache import cache_folder, exclusively, stamp_of, whole_or_absent

LARGE = 2**26  # bytes; less than this is not worth a file
BLOCK = 2**18
_LAYOUT = 1  # part of a copy's name. Raise it when the checks or conversions of arrays change.
_ALIGNMENT = 64


def blocks(array: Array) -> Iterator[Array]:
    """Views of a few examples each, so that what is computed from one is small."""
    rows = max(BLOCK * len(array) // max(array.nbytes, 1), 1)
    return (array[first : first + rows] for first in range(0, len(array), rows))


def converted(array: Array, dtype: npt.DTypeLike, change: Callable[[Array], Array] | None = None) -> Array:
    """Contiguous and of this type, after any `change` to each block."""
    if not change and array.dtype == dtype and array.flags.c_contiguous:
        return array

    def convert(block: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):  # the caller checks the values
            return np.ascontiguousarray(change(block) if change else block, dtype)

    example = convert(array[:1])
    content = _joined(lambda: map(convert, blocks(array)), len(array) * example.nbytes)
    return content.view(dtype).reshape(len(array), *example.shape[1:])


def read_bytes(file: Any, most: int) -> Array:
    """Up to `most` bytes from the file's position on."""
    start = file.tell()

    def pieces() -> Iterator[Array]:
        file.seek(start)
        left = most
        while piece := file.read(min(left, BLOCK)):
            left -= len(piece)
            yield np.frombuffer(piece, np.uint8)

    return _joined(pieces, most)


def _joined(pieces: Callable[[], Iterable[Array]], most: int) -> Array:
    """Their bytes in a row. Many go to a file without a name, which ends with the array."""
    if most >= LARGE:
        with contextlib.suppress(OSError, ValueError), tempfile.TemporaryFile(dir=_folder(room=most)) as file:
            file.writelines(piece.data for piece in pieces())
            file.flush()
            return np.asarray(np.memmap(file, np.uint8, "r"))
    content, end = np.empty(most, np.uint8), 0
    for piece in pieces():
        content[end : end + piece.nbytes] = piece.reshape(-1).view(np.uint8)
        end += piece.nbytes
    return content[:end]


def shared(identity: object, files: Sequence[Path], load: Callable[[], DataSet], size: int | None = None) -> DataSet:
    """One process loads and checks the arrays, and all map its result.

    `identity` is all that the result depends on, apart from the `files`. `size` is theirs when unpacked, if known.
    """
    with contextlib.ExitStack() as held:
        try:
            path = _path_of(identity, files)
            is_large = (size or sum(file.stat().st_size for file in files)) >= LARGE
            if is_large and not path.exists():
                held.enter_context(exclusively(_folder() / path.name))
        except OSError:
            is_large = False
        if not is_large:
            return load()
        if data := _mapped(path):
            return data
        _remove_unused(path.parent)
        data = load()
        with contextlib.suppress(OSError):
            if _path_of(identity, files) == path:  # or else a file changed while it was read
                _write(data, path)
        return _mapped(path) or data


def _path_of(identity: object, files: Sequence[Path]) -> Path:
    """A changed file gets another name, so that a copy which some run has mapped is never replaced."""
    stamps = [(str(file.resolve()), stamp_of(file)) for file in files]
    digest = hashlib.sha256(ascii((_LAYOUT, identity, stamps)).encode()).hexdigest()
    return cache_folder("arrays") / f"{digest[:32]}.arrays"


def _folder(room: int = 0) -> Path:
    """As much must stay free as is taken, since checkpoints may go to the same disk."""
    folder = cache_folder("arrays")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < 2 * room:
        raise OSError(errno.ENOSPC, "too little room")
    return folder


def _write(data: DataSet, path: Path) -> None:
    arrays = [*data.train.arrays, *data.test.arrays]
    facts = {"num_outputs": data.num_outputs, "class_names": data.class_names, "test_origin": data.test_origin}
    _folder(room=sum(array.nbytes for array in arrays))
    with whole_or_absent(path) as file:
        _hold(file)
        file.write(json.dumps([facts, [(array.dtype.str, array.shape) for array in arrays]]).encode() + b"\n")
        for array in arrays:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.writelines(np.ascontiguousarray(block).data for block in blocks(array))


def _mapped(path: Path) -> DataSet | None:
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        _hold(file)
        facts, forms = json.loads(file.readline())
        end, arrays = file.tell(), []
        for dtype, shape in forms:
            start = end + -end % _ALIGNMENT
            arrays.append(np.asarray(np.memmap(file, dtype, "r", start, tuple(shape))))
            end = start + arrays[-1].nbytes
        return DataSet(ArraySource(*arrays[:2]), ArraySource(*arrays[2:]), **facts)
    return None


def _hold(file: IO[bytes]) -> None:
    """Marks it as in use, for as long as it is open or mapped."""
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH)


def _remove_unused(folder: Path) -> None:
    """Otherwise each version of a data set, and each writer that was killed, would leave a large file for ever."""
    for path in [*folder.glob("*.arrays"), *folder.glob(".*.partial")]:
        with contextlib.suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
