"""The binary release of CIFAR-10 and CIFAR-100 (Krizhevsky 2009), as its archive or unpacked."""

import dataclasses
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distamp.data.source import DataSet
from distamp.data.sources.array_inputs import Stored
from distamp.data.sources.download import MAX_BYTES, fetch
from distamp.data.sources.file_names import refuse_dead_link, refuse_same_content
from distamp.data.sources.labelled import labelled_data_set
from distamp.data.sources.shared_arrays import shared
from distamp.errors import DistampError

URL = "https://www.cs.toronto.edu/~kriz"
PIXEL_BYTES = 3 * 32 * 32
TRAIN_IMAGES, TEST_IMAGES = 50_000, 10_000


class Release(NamedTuple):
    archive: str
    sha256: str
    train: list[str]
    test: list[str]
    names: str
    label_bytes: int  # the last is the class
    classes: int


RELEASES = {
    "cifar10": Release(
        "cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        [f"data_batch_{number}.bin" for number in range(1, 6)],
        ["test_batch.bin"],
        "batches.meta.txt",
        label_bytes=1,
        classes=10,
    ),
    "cifar100": Release(
        "cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ["train.bin"],
        ["test.bin"],
        "fine_label_names.txt",
        label_bytes=2,
        classes=100,
    ),
}


def load_cifar(dataset: str = "cifar10", path: str | None = None, mirror: str | None = None) -> DataSet:
    release = RELEASES[dataset]
    origin = Path(path).expanduser() if path else fetch(dataset, mirror or URL, {release.archive: release.sha256})
    names = (release.archive, release.names, "*.bin")
    paths = (
        [origin] if origin.is_file() else sorted(p for n in names for p in (*origin.glob(n), *origin.glob(f"*/{n}")))
    )
    return shared(("cifar", dataset, str(origin)), paths, lambda: _load(origin, release))


def _load(origin: Path, release: Release) -> DataSet:
    files = _read_files(origin, release)
    width = release.label_bytes + PIXEL_BYTES
    _check_files(files, origin, release, width)

    def split(names: list[str]) -> tuple[Stored, Stored]:
        records = np.frombuffer(b"".join(files.pop(name) for name in names), np.uint8).reshape(-1, width)
        images = records[:, -PIXEL_BYTES:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        where = f"{', '.join(names)} in {origin}"
        return Stored(images, where), Stored(records[:, release.label_bytes - 1], where)

    names = files.get(release.names, b"").decode(errors="replace").split()
    if release.names in files and len(names) != release.classes:
        raise DistampError(
            f"{release.names} in {origin} names {len(names)} of {release.classes} classes; copy it again"
        )
    data = labelled_data_set(split(release.train), split(release.test), release.classes)
    return dataclasses.replace(data, class_names=names)


def _check_files(files: dict[str, bytes], origin: Path, release: Release, width: int) -> None:
    for name in release.train + release.test:
        if name not in files:
            raise DistampError(
                f"data.path: {origin} has no {name}; it should hold {release.archive} (the binary release, "
                f"not the Python one) or its files. For the other release, set data.dataset"
            )
    # A file may be cut between two records. The batches are equally long, and beside one whole file all are whole.
    lengths = dict.fromkeys(release.train, TRAIN_IMAGES // len(release.train) * width)
    lengths[release.test[0]] = TEST_IMAGES * width
    if not any(len(files[name]) == length for name, length in lengths.items()):
        lengths = dict.fromkeys(release.train, max(len(files[name]) for name in release.train))
    for name in release.train + release.test:
        if len(files[name]) < lengths.get(name, width) or not files[name] or len(files[name]) % width:
            raise DistampError(f"{name} in {origin} is cut short, at {len(files[name])} bytes; copy it again")
    train, test = ({f"{name} in {origin}": files[name] for name in names} for names in (release.train, release.test))
    refuse_same_content(train, test)


def _read_files(origin: Path, release: Release) -> dict[str, bytes]:
    wanted = [*release.train, *release.test, release.names]
    files: dict[str, bytes] = {}
    try:
        for path, content in _contents(origin, release.archive, wanted):
            if files.setdefault(path.name, content) != content:
                raise DistampError(f"data.path: {origin} holds two different {path.name}; remove the stale one")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
        raise DistampError(f"data.path: cannot read {origin}: {error}; copy it again") from None
    return files


def _contents(origin: Path, archive_name: str, wanted: list[str]) -> Iterator[tuple[Path, bytes]]:
    nearby = [*origin.glob("*/*"), *origin.glob("*")]
    unpacked = [path for path in nearby if path.name in wanted]
    archive = origin if origin.is_file() else origin / archive_name
    for path in (origin, archive, *unpacked):
        refuse_dead_link(path)
    for path in nearby:
        if re.fullmatch(r"data_batch_\d+\.bin", path.name) and path.name not in wanted and "data_batch_1.bin" in wanted:
            raise DistampError(f"{path} is no part of the release, and would be left out; move it away")
    if unpacked or not archive.exists():
        yield from ((path, path.read_bytes()) for path in unpacked)
        return
    with tarfile.open(archive) as members:
        for member in members:
            if Path(member.name).name in wanted and (content := members.extractfile(member)):
                yield Path(member.name), content.read(MAX_BYTES)
        assert members.fileobj
        members.fileobj.read(MAX_BYTES)  # gzip checks its checksum only at the very end
