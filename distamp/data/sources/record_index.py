"""Random access to the records of a list of TFRecord files, through an index of where each starts."""

import array
import bisect
import concurrent.futures
import functools
import hashlib
import itertools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distamp.data.source import Array
from distamp.data.sources import record_format
from distamp.data.sources.cache import Index, cached_index, stamp_of
from distamp.data.sources.image_folder import FILE_READERS
from distamp.errors import DistampError

_OPEN_FILES = 256  # for each split; opening is slow on a parallel file system

LabelOf = Callable[[bytes], int]


class FileFacts(NamedTuple):
    records: int
    digest: str
    lowest_label: int
    highest_label: int


class RecordIndex:
    """`label_of` gives a message's label or raises a ValueError, and `identity` is all that it depends on."""

    def __init__(self, paths: Sequence[Path], label_of: LabelOf, identity: object) -> None:
        index = cached_index(("tfrecord", list(map(str, paths)), identity), lambda: _scan(paths, label_of))
        self.files = {path: FileFacts(*facts) for path, facts in zip(paths, index.facts["files"], strict=True)}
        self.labels_checksum: int = index.facts["labels_checksum"]
        self._paths, self._offsets = paths, index.table
        self._starts = [0, *itertools.accumulate(facts.records for facts in self.files.values())]
        self._open = functools.lru_cache(_OPEN_FILES)(lambda number: paths[number].open("rb", buffering=0))

    def __len__(self) -> int:
        return len(self._offsets)

    def name_of(self, index: int) -> str:
        number = self._file_of(index)
        return f"record {index - self._starts[number]} of {self._paths[number]}"

    def message(self, index: int) -> bytes:
        try:
            file = self._open(self._file_of(index))
            return record_format.read_record(file.fileno(), int(self._offsets[index]))
        except (OSError, ValueError) as error:
            raise DistampError(f"cannot read {self.name_of(index)}: {error}") from None

    def _file_of(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1


def _scan(paths: Sequence[Path], label_of: LabelOf) -> Index:
    """Reads every record once, so that damage and wrong labels show now rather than hours into the run."""
    stamps, tables, files, checksum = {}, [], [], 0
    pool = concurrent.futures.ThreadPoolExecutor(FILE_READERS)
    try:
        scans = pool.map(lambda path: _scan_file(path, label_of), paths)
        for path, (stamp, offsets, labels, digest) in zip(paths, scans, strict=True):
            stamps[str(path)] = stamp
            tables.append(offsets)
            files.append(FileFacts(len(offsets), digest, int(labels.min()), int(labels.max())))
            checksum = zlib.crc32(labels.data, checksum)
    finally:
        pool.shutdown(cancel_futures=True)
    return Index(np.concatenate(tables), {"files": files, "labels_checksum": checksum}, stamps)


def _scan_file(path: Path, label_of: LabelOf) -> tuple[list[int], Array, Array, str]:
    offsets, labels, checksums, offset = array.array("q"), array.array("q"), array.array("I"), 0
    try:
        stamp = stamp_of(path)
        with path.open("rb", buffering=0) as file:
            while offset < stamp[0]:
                message = record_format.read_record(file.fileno(), offset)
                labels.append(label_of(message))
                checksums.append(record_format.crc_of(message))
                offsets.append(offset)
                offset += record_format.HEADER_BYTES + len(message) + record_format.FOOTER_BYTES
    except (OSError, ValueError, OverflowError) as error:
        raise DistampError(f"cannot read record {len(offsets)} of {path}: {error}") from None
    if not offsets:
        raise DistampError(f"{path} is empty; copy it again, or remove it")
    return (
        stamp,
        np.frombuffer(offsets, np.int64),
        np.frombuffer(labels, np.int64),
        hashlib.sha256(checksums).hexdigest(),
    )
