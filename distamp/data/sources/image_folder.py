"""A folder for each class, under train/ and under val/ or test/."""

import concurrent.futures
import functools
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from distamp.data import image_files
from distamp.data.source import Array, DataSet, EncodedImages
from distamp.data.sources.cache import Index, cached_index, stamp_of
from distamp.errors import DistampError

TEST_NAMES = ("val", "valid", "validation", "test")  # the first that is there
FILE_READERS = 4  # a network file system answers several requests in the time of one
MAX_DEPTH = 20
_CHECKERS = 16
_CLUTTER = ("__MACOSX", "@eaDir")  # besides all that starts with a dot


class Folder(EncodedImages):
    def __init__(self, root: Path, index: Index, classes: Sequence[str], size: int, rows: Array | None = None) -> None:
        self.size = size
        self._root, self._names, self._rows = os.fsencode(root), index.table, rows
        self._ends = np.cumsum(list(index.facts.values()))
        self._labels = [classes.index(name) for name in index.facts]

    def __len__(self) -> int:
        return len(self._names if self._rows is None else self._rows)

    def name_of(self, index: int) -> str:
        return os.fsdecode(self._root + b"/" + self._names[self._row(index)])

    def example(self, index: int) -> tuple[bytes, int]:
        name = self.name_of(index)
        try:
            return Path(name).read_bytes(), self._labels[self._ends.searchsorted(self._row(index), "right")]
        except OSError as error:
            raise DistampError(f"cannot read {name}: {error.strerror}") from None

    def _row(self, index: int) -> int:
        return index if self._rows is None else self._rows[index]


def load_image_folder(path: str, size: int = 224, test_share: float = 0.1, split_seed: int = 0) -> DataSet:
    root = Path(path).expanduser().resolve()
    parts = {entry.name.lower(): Path(entry) for entry in listing(root) if entry.is_dir()}
    train_root = parts.get("train") or parts.get("training") or root
    test_root = next((parts[name] for name in TEST_NAMES if name in parts), None)
    if test_root and train_root == root:
        raise DistampError(f"data.path: {root} has {test_root.name}/ but no train/ beside it")
    index = _index_of(train_root)
    classes = list(index.facts)
    if len(classes) < 2:
        raise DistampError(f"{train_root} has one class only, {classes[0]}; it should hold a folder for each class")
    if test_root:
        test_index = _index_of(test_root)
        if unknown := [name for name in test_index.facts if name not in index.facts]:
            raise DistampError(f"{test_root} has the class {unknown[0]}, which {train_root} lacks; rename or remove it")
        train, test = Folder(train_root, index, classes, size), Folder(test_root, test_index, classes, size)
    else:
        train, test = (Folder(train_root, index, classes, size, rows) for rows in _split(index, test_share, split_seed))
        if not len(test):
            raise DistampError(f"{train_root} has one image a class, and so none to test on; add a val/ beside it")
    return DataSet(train, test, len(classes), classes, FILE_READERS)


def listing(folder: str | Path) -> list[os.DirEntry[str]]:
    """Without what file managers and notebooks leave behind, and in one order on any system."""
    try:
        entries = [entry for entry in os.scandir(folder) if entry.name[0] != "." and entry.name not in _CLUTTER]
    except OSError as error:
        raise DistampError(f"data.path: cannot list {folder}: {error.strerror}") from None
    return sorted(entries, key=lambda entry: _composed(entry.name))


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS writes é as two characters


def _split(index: Index, test_share: float, seed: int) -> tuple[Array, Array]:
    """The same share of each class, with at least one image on either side where there are two."""
    random, is_test = np.random.RandomState(seed), []
    for count in index.facts.values():
        is_test.append(random.permutation(count) < min(max(round(count * test_share), 1), count - 1))
    return np.flatnonzero(~np.concatenate(is_test)), np.flatnonzero(np.concatenate(is_test))


def _index_of(root: Path) -> Index:
    return cached_index(("image_folder", str(root)), functools.partial(_scan, root))


def _scan(root: Path) -> Index:
    """Its facts are each class's number of images. Adding, removing or renaming a file changes a folder's stamp."""
    stamps = {str(root): stamp_of(root)}

    def images_under(entry: os.DirEntry[str], depth: int) -> Iterator[str]:
        if not entry.is_dir():
            yield from [entry.path] * (entry.name.rpartition(".")[2].lower() in image_files.ENDINGS)
            return
        if depth > MAX_DEPTH:
            raise DistampError(f"{entry.path} is more than {MAX_DEPTH} folders deep; does a link lead back up?")
        stamps[entry.path] = stamp_of(entry.path)
        for inner in listing(entry.path):
            yield from images_under(inner, depth + 1)

    tables, problems = [], []
    counts: dict[str, int] = {}
    with concurrent.futures.ThreadPoolExecutor(_CHECKERS) as pool:
        for entry in listing(root):
            if not (paths := list(images_under(entry, 1))):
                continue
            if not entry.is_dir():
                raise DistampError(f"{entry.path} is in no class; move each image into a folder named for its class")
            shares = [paths[first::_CHECKERS] for first in range(_CHECKERS)]
            problems += [problem for found in pool.map(_problems_of, shares) for problem in found]
            tables.append(np.array([os.fsencode(path[len(str(root)) + 1 :]) for path in paths]))
            counts[_composed(entry.name)] = counts.get(_composed(entry.name), 0) + len(paths)
    if problems:  # all at once, and now rather than hours into the first epoch
        more = [f"and {len(problems) - 10} more"] * (len(problems) > 10)
        raise DistampError("\n".join(sorted(problems)[:10] + more))
    if not tables:
        raise DistampError(f"data.path: {root} holds no images; it should have a folder of them for each class")
    return Index(np.concatenate(tables), counts, stamps)


def _problems_of(paths: Sequence[str]) -> list[str]:
    problems = []
    for path in paths:
        try:
            with Path(path).open("rb") as file:
                if not image_files.plain_jpeg_shape(file, path):
                    image_files.decode(file, path)
        except (DistampError, OSError) as error:
            problems.append(f"cannot read {path}: {error.strerror}" if isinstance(error, OSError) else str(error))
    return problems
