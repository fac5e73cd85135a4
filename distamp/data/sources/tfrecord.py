"""TFRecord files of encoded images and labels, or of the user's own features, read at random."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from distamp.config.fields import IMPORT_PATH
from distamp.config.imports import resolve
from distamp.data.source import DataSet, EncodedImages
from distamp.data.sources import record_format
from distamp.data.sources.file_names import refuse_same_content
from distamp.data.sources.image_folder import FILE_READERS
from distamp.data.sources.labelled import MOST_INFERRED_CLASSES
from distamp.data.sources.parsed_records import Parse, ParsedRecords
from distamp.data.sources.record_files import Shards, find_shards
from distamp.data.sources.record_index import LabelOf, RecordIndex
from distamp.errors import DistampError

IMAGE_KEY, LABEL_KEY = "image/encoded", "image/class/label"
CLASS_NAMES, RECORD_COUNTS = "classes.json", "shards.json"


class Keys(NamedTuple):
    image: str
    label: str


class Records(EncodedImages):
    def __init__(self, index: RecordIndex, keys: Keys, size: int, label_offset: int) -> None:
        self.size = size
        self.labels_checksum = index.labels_checksum  # of the labels as they are stored, before the offset
        self._index, self._keys, self._label_offset = index, keys, label_offset

    def __len__(self) -> int:
        return len(self._index)

    def name_of(self, index: int) -> str:
        return self._index.name_of(index)

    def example(self, index: int) -> tuple[bytes, int]:
        message = self._index.message(index)
        try:
            image, label = _parse(message, self._keys)
        except ValueError as error:
            raise DistampError(f"cannot read {self.name_of(index)}: {error}") from None
        return image, label - self._label_offset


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
    parse: str | None = None,
    outputs: int | None = None,
) -> DataSet:
    root, keys = Path(path).expanduser().resolve(), Keys(image_key, label_key)
    shards = find_shards(root, train_files, test_files)
    names = [str(name) for name in _read_json(root / CLASS_NAMES, list, "list of the classes' names")]
    train: Records | ParsedRecords
    test: Records | ParsedRecords
    if parse:
        if label_offset or keys != (IMAGE_KEY, LABEL_KEY):
            raise DistampError(
                "data.parse reads the features itself; remove data.image_key, label_key and label_offset"
            )
        count = outputs or classes or len(names)
        if not count:
            raise DistampError("data.parse needs data.outputs, the number of classes or of values that the model gives")
        function = _imported(parse)
        # Only the function knows where the labels are, so each record's checksum stands in for its label.
        train, test = (ParsedRecords(index, function) for index in _indexes(root, shards, record_format.crc_of, None))
    else:
        if outputs:
            raise DistampError("data.outputs goes with data.parse; for images and their labels, set data.classes")
        indexes = _indexes(root, shards, lambda message: _parse(message, keys)[1], tuple(keys))
        count = _count_classes(indexes, classes or len(names), label_offset, has_names=bool(names))
        train, test = (Records(index, keys, size, label_offset or 0) for index in indexes)
    class_names = names if len(names) == count else []
    return DataSet(train, test, count, class_names, FILE_READERS, shuffle_block, shards.test_origin)


def _imported(parse: str) -> Parse:
    if not IMPORT_PATH.fullmatch(parse):
        raise DistampError(f"data.parse should be an import path (module:function), not {parse}")
    try:
        return resolve("data", parse)
    except DistampError as error:
        raise DistampError(str(error).replace("data.name", "data.parse", 1)) from None


def _indexes(root: Path, shards: Shards, label_of: LabelOf, identity: object) -> list[RecordIndex]:
    indexes = [RecordIndex(paths, label_of, identity) for paths in (shards.train, shards.test)]
    refuse_same_content(*({str(path): facts.digest for path, facts in index.files.items()} for index in indexes))
    # A file that is cut between two records is still a valid file. Only the count that pack wrote down shows it.
    counts = _read_json(root / RECORD_COUNTS, dict, "mapping of each file's name to its number of records")
    for path, facts in (indexes[0].files | indexes[1].files).items():
        if path.parent == root and counts.get(path.name, facts.records) != facts.records:
            raise DistampError(
                f"{path} has {facts.records} records, but {RECORD_COUNTS} says {counts[path.name]}; copy it again"
            )
    return indexes


def _count_classes(indexes: list[RecordIndex], classes: int, label_offset: int | None, *, has_names: bool) -> int:
    files, offset = indexes[0].files | indexes[1].files, label_offset or 0
    lowest, file = min((facts.lowest_label, path) for path, facts in files.items())
    if lowest > 0 and label_offset is None and not has_names:
        raise DistampError(
            f"the labels start at {lowest} (in {file}), and classes at 0; "
            f"set data.label_offset={lowest} to take that off, or 0 to keep them as they are"
        )
    highest = max(facts.highest_label for facts in indexes[0].files.values())
    classes = classes or min(highest - offset + 1, MOST_INFERRED_CLASSES)
    for path, facts in files.items():
        for label in (facts.lowest_label, facts.highest_label):
            if not 0 <= label - offset < classes:
                raise DistampError(
                    f"{path} has the label {label}, outside the class range {offset} to {offset + classes - 1}; "
                    "correct data.label_offset or data.classes"
                )
    if classes < 2:
        raise DistampError(f"the records in {file.parent} have one class only; there is nothing to tell apart")
    return classes


def _read_json(path: Path, kind: type, meaning: str) -> Any:
    """An empty one if there is no such file."""
    try:
        return kind(json.loads(path.read_bytes())) if path.exists() else kind()
    except (OSError, ValueError, TypeError) as error:
        raise DistampError(f"{path} should hold a JSON {meaning}: {error}") from None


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
                f"it has no {kind} under {key}; set data.{kind}_key to one of {', '.join(sorted(features))}, "
                "or for other features set data.parse"
            )
    if len(labels) > 1 and sorted(labels) == [0] * (len(labels) - 1) + [1]:
        return images[0], list(labels).index(1)
    if len(labels) > 1 or labels[0] % 1:
        raise ValueError(f"its label {list(labels)!s:.60} is neither a class nor one-hot")
    return images[0], int(labels[0])
