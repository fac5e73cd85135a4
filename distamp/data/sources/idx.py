"""The four IDX files of MNIST and its relatives, plain or gzipped."""

import dataclasses
import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from distamp.data.source import DataSet
from distamp.data.sources.array_inputs import Stored
from distamp.data.sources.download import fetch
from distamp.data.sources.file_names import refuse_dead_link
from distamp.data.sources.labelled import labelled_data_set
from distamp.data.sources.shared_arrays import blocks, read_bytes, shared
from distamp.errors import DistampError

SAMPLE = Path(__file__).parents[1] / "fashion_mnist_sample"
FASHION_MNIST_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# SHA-256 of the unpacked files, since mirrors compress them differently.
FASHION_MNIST = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist"
MNIST = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
FILES = tuple(MNIST)
GARMENTS = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
_BEST_COMPRESSION = 1032  # deflate can do no better


def load_idx(
    path: str | None = None, dataset: str | None = None, mirror: str | None = None, classes: int | None = None
) -> DataSet:
    if path:
        folder = Path(path).expanduser()
    elif dataset == "fashion_mnist":
        folder = fetch(dataset, mirror or FASHION_MNIST_URL, FASHION_MNIST, gunzip=True)
    elif dataset == "mnist":
        folder = fetch(dataset, mirror or MNIST_URL, MNIST, gunzip=True)
    else:
        folder = SAMPLE

    def load() -> DataSet:
        x_train, y_train, x_test, y_test = (read_idx(folder, name) for name in FILES)
        data = labelled_data_set((x_train, y_train), (x_test, y_test), classes)
        return dataclasses.replace(data, test_origin=f"{folder.name}/{Path(x_test.origin).name}")

    data = shared(("idx", folder.name, classes), [path for name in FILES for path in _paths_of(folder, name)], load)
    is_fashion = folder == SAMPLE or dataset == "fashion_mnist"
    return dataclasses.replace(data, class_names=GARMENTS) if is_fashion and data.num_outputs == 10 else data


def _paths_of(folder: Path, name: str) -> list[Path]:
    # Unpacking the original archives on Windows gives train-images.idx3-ubyte.
    spellings = [folder / f"{stem}{end}" for stem in (name, name.replace("-idx", ".idx")) for end in ("", ".gz")]
    for path in spellings:
        refuse_dead_link(path)
    return [path for path in spellings if path.is_file()]


def read_idx(folder: Path, name: str) -> Stored:
    found = [_read(path, axes=3 if "images" in name else 1) for path in _paths_of(folder, name)]
    if not found:
        raise DistampError(f"data.path: {folder} should be a folder that holds {name} or {name}.gz")
    for other in found[1:]:
        is_alike = other.array.shape == found[0].array.shape
        if not (is_alike and all(map(np.array_equal, blocks(other.array), blocks(found[0].array), strict=True))):
            raise DistampError(f"{found[0].origin} and {other.origin} differ; remove the one that is stale")
    return found[0]


def _read(path: Path, axes: int) -> Stored:
    try:
        with path.open("rb") as raw:
            # By content, since browsers unpack a download and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            header = file.read(4 + 4 * axes)
            if header[:4] != bytes([0, 0, 8, axes]) or len(header) < 4 + 4 * axes:
                raise DistampError(f"{path} does not start as an IDX file of bytes with {axes} axes does")
            shape = np.frombuffer(header[4:], ">u4").tolist()
            content = read_bytes(file, min(math.prod(shape) + 1, path.stat().st_size * _BEST_COMPRESSION))
    except (OSError, EOFError, MemoryError, zlib.error) as error:
        raise DistampError(f"cannot read {path}: {error}") from None
    if len(content) != math.prod(shape):
        amount = "fewer" if len(content) < math.prod(shape) else "more"
        raise DistampError(f"{path} holds {amount} bytes than the shape {shape} in its header; copy it again")
    if not content.size:
        raise DistampError(f"{path} holds no examples")
    return Stored(content.reshape(shape), str(path))
