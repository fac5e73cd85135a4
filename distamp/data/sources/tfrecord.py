"""TFRecord files of encoded images and labels, read at random through an index of their records."""

import array
import bisect
import concurrent.futures
import functools
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from distamp.data.source import DataSet, EncodedImages
from distamp.data.sources import record_format
from distamp.data.sources.cache import Index, cached_index, stamp_of
from distamp.data.sources.image_folder import FILE_READERS, TEST_NAMES, listing
from distamp.data.sources.labelled import MOST_INFERRED_CLASSES
from distamp.errors import DistampError

IMAGE_KEY, LABEL_KEY = "image/encoded", "image/class/label"
CLASS_NAMES = "classes.json"
_OPEN_FILES = 256  # for each split; opening is slow on a parallel file system
_NOT_RECORDS = (".idx", ".index", ".json", ".txt", ".csv", ".md", ".md5", ".py", ".yaml")


class Keys(NamedTuple):
    image: str
    label: str


class Records(EncodedImages):
    def __init__(self, paths: Sequence[Path], keys: Keys, size: int, label_offset: int) -> None:
        self.size = size
        self._paths, self._keys, self._label_offset = paths, keys, label_offset
        index = cached_index(("tfrecord", list(map(str, paths)), tuple(keys)), lambda: _scan(paths, keys))
        self._offsets = index.table
        self._starts = [0, *itertools.accumulate(index.facts["records"])]
        # Each with a file that holds it.
        self.lowest_label, self.highest_label = index.facts["lowest"], index.facts["highest"]
        self._open = functools.lru_cache(_OPEN_FILES)(lambda number: paths[number].open("rb", buffering=0))

    def __len__(self) -> int:
        return len(self._offsets)

    def name_of(self, index: int) -> str:
        number = self._file_of(index)
        return f"record {index - self._starts[number]} of {self._paths[number]}"

    def example(self, index: int) -> tuple[bytes, int]:
        try:
            file = self._open(self._file_of(index))
            image, label = _parse(record_format.read_record(file.fileno(), int(self._offsets[index])), self._keys)
        except (OSError, ValueError) as error:
            raise DistampError(f"cannot read {self.name_of(index)}: {error}") from None
        return image, label - self._label_offset

    def _file_of(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1


def load_tfrecord(
    path: str,
    size: int = 224,
    classes: int | None = None,
    label_offset: int | None = None,
    image_key: str = IMAGE_KEY,
    label_key: str = LABEL_KEY,
    train_files: str | None = None,
    test_files: str | None = None,
    shuffle_block: int = 1,
) -> DataSet:
    root, offset = Path(path).expanduser().resolve(), label_offset or 0
    splits = _files(root, train_files, ["train"]), _files(root, test_files, TEST_NAMES)
    if shared := set(splits[0]) & set(splits[1]):
        raise DistampError(f"{min(shared)} is among both splits' files; set data.train_files and data.test_files")
    train, test = (Records(paths, Keys(image_key, label_key), size, offset) for paths in splits)
    names = _class_names(root / CLASS_NAMES)

    lowest, file = min(train.lowest_label, test.lowest_label)
    if lowest > 0 and label_offset is None and not names:
        raise DistampError(
            f"the labels start at {lowest} (in {file}), and classes at 0; "
            f"set data.label_offset={lowest} to take that off, or 0 to keep them as they are"
        )
    classes = classes or len(names) or min(train.highest_label[0] - offset + 1, MOST_INFERRED_CLASSES)
    for label, file in (train.lowest_label, train.highest_label, test.lowest_label, test.highest_label):
        if not 0 <= label - offset < classes:
            raise DistampError(
                f"{file} has the label {label}, outside the class range {offset} to {offset + classes - 1}; "
                "correct data.label_offset or data.classes"
            )
    if classes < 2:
        raise DistampError(f"the records in {root} have one class only; there is nothing to tell apart")
    return DataSet(train, test, classes, names if len(names) == classes else (), FILE_READERS, shuffle_block)


def _files(root: Path, pattern: str | None, words: Sequence[str]) -> list[Path]:
    """Those that match, or else those with the first of the `words` in their own name or their folder's."""
    entries = listing(root)
    if pattern:
        found = sorted(path for path in root.glob(pattern) if path.is_file() and not path.name.startswith("."))
    else:
        inner = [file for entry in entries for file in (listing(entry.path) if entry.is_dir() else [entry])]
        paths = [Path(file) for file in inner if not file.is_dir() and not file.name.lower().endswith(_NOT_RECORDS)]
        by_word = (
            [
                path
                for path in paths
                if re.search(rf"(?<![a-z]){word}(ing)?(?![a-z])", str(path.relative_to(root)).lower())
            ]
            for word in words
        )
        found = next(filter(None, by_word), [])
    if not found:
        key = "train_files" if "train" in words else "test_files"
        raise DistampError(f"data.path: {root} has no files like {pattern or f'{words[0]}-*'}; set data.{key}")
    return found


def _class_names(path: Path) -> list[str]:
    try:
        return [str(name) for name in json.loads(path.read_bytes())] if path.exists() else []
    except (OSError, ValueError, TypeError) as error:
        raise DistampError(f"{path} should hold a JSON list of the classes' names: {error}") from None


def _scan(paths: Sequence[Path], keys: Keys) -> Index:
    """Reads every record once, so that damage and wrong labels show now rather than hours into the run."""
    pool = concurrent.futures.ThreadPoolExecutor(FILE_READERS)
    try:
        stamps, offsets, lowest, highest = zip(*pool.map(lambda path: _scan_file(path, keys), paths), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)
    facts = {"records": [len(part) for part in offsets], "lowest": min(lowest), "highest": max(highest)}
    return Index(np.concatenate(offsets), facts, dict(zip(map(str, paths), stamps, strict=True)))


def _scan_file(path: Path, keys: Keys) -> tuple[Any, ...]:
    offsets, labels, offset = array.array("q"), set(), 0
    try:
        stamp = stamp_of(path)
        with path.open("rb", buffering=0) as file:
            while offset < stamp[0]:
                message = record_format.read_record(file.fileno(), offset)
                labels.add(_parse(message, keys)[1])
                offsets.append(offset)
                offset += record_format.HEADER_BYTES + len(message) + record_format.FOOTER_BYTES
    except (OSError, ValueError) as error:
        raise DistampError(f"cannot read record {len(offsets)} of {path}: {error}") from None
    if not offsets:
        raise DistampError(f"{path} is empty; copy it again, or remove it")
    return stamp, np.frombuffer(offsets, np.int64), [min(labels), str(path)], [max(labels), str(path)]


def _parse(message: bytes, keys: Keys) -> tuple[bytes, int]:
    try:
        features = record_format.parse_example(message)
    except DecodeError:
        raise ValueError("it is no tf.train.Example") from None
    images = features[keys.image].bytes.value if keys.image in features else []
    labels = (features[keys.label].ints.value or features[keys.label].floats.value) if keys.label in features else []
    for kind, key, is_there in (("image", keys.image, len(images) == 1), ("label", keys.label, len(labels) > 0)):
        if not is_there:
            raise ValueError(
                f"it has no {kind} under {key}; set data.{kind}_key to one of {', '.join(sorted(features))}"
            )
    if len(labels) > 1 and sorted(labels) == [0] * (len(labels) - 1) + [1]:
        return images[0], list(labels).index(1)
    if len(labels) > 1 or labels[0] % 1:
        raise ValueError(f"its label {list(labels)!s:.60} is neither a class nor one-hot")
    return images[0], int(labels[0])
