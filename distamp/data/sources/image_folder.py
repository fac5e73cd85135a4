"""A folder of images for each class, read through an index of the files."""

import concurrent.futures
import filecmp
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from distamp.data import image_files
from distamp.data.source import Array, DataSet, EncodedImages
from distamp.data.sources.cache import Index, cached_index, stamp_of
from distamp.data.sources.file_names import copies_among, listing
from distamp.data.sources.folder_layout import Classes, find_layout
from distamp.errors import DistampError

FILE_READERS = 4  # a network file system answers several requests in the time of one
_CHECKERS = 16
_MOST_PROBLEMS = 10


class Folder(EncodedImages):
    def __init__(self, index: Index, classes: Sequence[str], size: int, rows: Array | None = None) -> None:
        self.size = size
        self._root, self._names, self._rows = os.fsencode(index.facts["root"]), index.table, rows
        counts, numbers = index.facts["counts"], {name: label for label, name in enumerate(classes)}
        self._ends = np.cumsum(list(counts.values()))
        self._labels = [numbers[name] for name in counts]
        labels = np.repeat(np.array(self._labels, "<i8"), list(counts.values()))
        self.labels_checksum = zlib.crc32((labels if rows is None else labels[rows]).data)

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


def load_image_folder(
    path: str,
    size: int = 224,
    test_share: float = 0.1,
    split_seed: int = 0,
    train_folder: str | None = None,
    test_folder: str | None = None,
) -> DataSet:
    root = Path(path).expanduser().resolve()
    layout = find_layout(root, train_folder, test_folder)
    classes = list(dict(layout.train))
    if len(classes) < 2:
        raise DistampError(f"{root} has one class only, {classes[0]}; it should hold a folder for each class")
    index = _index_of(layout.train)
    if layout.test:
        train, test = Folder(index, classes, size), Folder(_index_of(layout.test), classes, size)
    else:
        train, test = (Folder(index, classes, size, rows) for rows in _split(index, test_share, split_seed))
        if not len(test):
            raise DistampError(f"{root} has one image a class, and so none to test on; add a val/ beside train/")
    origin = layout.test_origin or f"{100 * test_share:g}% of each class, held out"
    if layout.unused:
        origin += f" (not used: {', '.join(layout.unused)})"
    return DataSet(train, test, len(classes), classes, FILE_READERS, test_origin=origin)


def _split(index: Index, test_share: float, seed: int) -> tuple[Array, Array]:
    """The same share of each class, with at least one image on either side where there are two."""
    random, is_test = np.random.RandomState(seed), []
    for count in index.facts["counts"].values():
        is_test.append(random.permutation(count) < min(max(round(count * test_share), 1), count - 1))
    return np.flatnonzero(~np.concatenate(is_test)), np.flatnonzero(np.concatenate(is_test))


def _index_of(classes: Classes) -> Index:
    return cached_index(("image_folder", [tuple(pair) for pair in classes]), lambda: _scan(classes))


def _scan(classes: Classes) -> Index:
    """Checks every file. Adding, removing or renaming one changes its folder's stamp."""
    root = os.path.commonpath([Path(folder).parent for _, folder in classes])
    stamps = {}

    def images_under(folder: str) -> Iterator[str]:
        stamps[folder] = stamp_of(folder)
        for entry in listing(folder):
            if entry.is_dir():
                yield from images_under(entry.path)
            elif image_files.has_image_ending(entry.name):
                yield entry.path

    tables, problems = [], []
    counts: dict[str, int] = {}
    with concurrent.futures.ThreadPoolExecutor(_CHECKERS) as pool:
        for name, folder in classes:
            paths = list(images_under(folder))
            if not paths:
                raise DistampError(f"{folder} holds no images; restore them, or remove the folder")
            shares = [paths[first::_CHECKERS] for first in range(_CHECKERS)]
            damaged = [problem for found in pool.map(_problems_of, shares) for problem in found]
            problems += damaged or _stray_copies(folder, paths)
            tables.append(np.array([os.fsencode(path[len(root) + 1 :]) for path in paths]))
            counts[name] = counts.get(name, 0) + len(paths)
    if problems:  # all at once, and now rather than hours into the first epoch
        lines = sorted(problems)[:_MOST_PROBLEMS]
        if len(problems) > len(lines):
            lines.append(f"and {len(problems) - len(lines)} more")
        raise DistampError("\n".join(lines))
    return Index(np.concatenate(tables), {"root": root, "counts": counts}, stamps)


def _stray_copies(folder: str, paths: Sequence[str]) -> list[str]:
    """The content decides, since a browser also gives "x (1).jpg" to another picture of the same name."""
    return [
        f"{folder}/{copy} is a stray copy of {original}; remove it"
        for copy, original in copies_among(path[len(folder) + 1 :] for path in paths).items()
        if filecmp.cmp(Path(folder, copy), Path(folder, original), shallow=False)
    ]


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
