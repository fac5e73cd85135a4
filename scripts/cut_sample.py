"""Cuts the quickstart's sample from Fashion-MNIST: the first images of each class, in their own order.

python scripts/cut_sample.py FOLDER_OF_THE_FULL_SET
"""

import gzip
import sys
from pathlib import Path

import numpy as np

from distamp.data.sources.idx import FILES, SAMPLE, read_idx

PER_CLASS = {FILES[:2]: 700, FILES[2:]: 200}


def write_idx(path: Path, array: np.ndarray) -> None:
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


def main(folder: Path) -> None:
    for names, count in PER_CLASS.items():
        images, labels = (read_idx(folder, name).array for name in names)
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(10)]))
        for name, array in zip(names, (images, labels), strict=True):
            write_idx(SAMPLE / f"{name}.gz", array[chosen])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
