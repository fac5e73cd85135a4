"""The binary release of CIFAR-10 and CIFAR-100 (Krizhevsky 2009), as its archive or unpacked."""

import dataclasses
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distamp.data.source import DataSet
from distamp.data.sources.download import MAX_BYTES, fetch
from distamp.data.sources.labelled import Stored, labelled_data_set
from distamp.errors import DistampError

URL = "https://www.cs.toronto.edu/~kriz"
PIXEL_BYTES = 3 * 32 * 32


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
    files = _read_files(origin, release)

    def split(names: list[str]) -> tuple[Stored, Stored]:
        width = release.label_bytes + PIXEL_BYTES
        for name in names:
            if name not in files:
                raise DistampError(
                    f"data.path: {origin} has no {name}; it should hold {release.archive} (the binary release, "
                    f"not the Python one) or its files, since data.dataset is {dataset}"
                )
            if not files[name] or len(files[name]) % width:
                raise DistampError(f"{name} in {origin} is cut short, at {len(files[name])} bytes; copy it again")
        records = np.frombuffer(b"".join(files.pop(name) for name in names), np.uint8).reshape(-1, width)
        images = records[:, -PIXEL_BYTES:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        where = f"{', '.join(names)} in {origin}"
        return Stored(images, where), Stored(records[:, release.label_bytes - 1], where)

    data = labelled_data_set(split(release.train), split(release.test), release.classes)
    return dataclasses.replace(data, class_names=files.get(release.names, b"").decode(errors="replace").split())


def _read_files(origin: Path, release: Release) -> dict[str, bytes]:
    wanted = [*release.train, *release.test, release.names]
    try:
        unpacked = {path.name: path for name in wanted for path in [*origin.glob(f"*/{name}"), *origin.glob(name)]}
        archive = origin if origin.is_file() else origin / release.archive
        if unpacked or not archive.exists():
            return {name: path.read_bytes() for name, path in unpacked.items()}
        with tarfile.open(archive, "r|*") as members:
            return {
                Path(member.name).name: content.read(MAX_BYTES)
                for member in members
                if Path(member.name).name in wanted and (content := members.extractfile(member))
            }
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise DistampError(f"data.path: cannot read {origin}: {error}; copy it again") from None
