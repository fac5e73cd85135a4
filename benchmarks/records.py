"""Measures the TFRecord reader on generated records: start-up and memory by their number, and records a second.

python benchmarks/records.py [--counts 1300000 13000000] [--scratch FOLDER]
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from distamp.data.sampler import Sampler
from distamp.data.sources import record_format
from distamp.data.sources.tfrecord import IMAGE_KEY, LABEL_KEY, load_tfrecord

IMAGENET_BYTES = 110_000
SHARDS = 1024


def write(folder, count, image_bytes, shards):
    folder.mkdir()

    def record(label):
        return record_format.framed(
            record_format.serialize_example({IMAGE_KEY: os.urandom(image_bytes), LABEL_KEY: label})
        )

    records = [record(label) for label in range(10)] * round(count / shards / 10)
    for number in range(shards):  # Each ends in a record of its own, since copies of a shard are refused.
        (folder / f"train-{number:05d}").write_bytes(b"".join([*records[:-1], record(9)]))
    (folder / "validation-00000").write_bytes(b"".join(records[:10]))
    return str(folder)


def start_up(path):
    """What a rank does before its first batch; then the memory once it is into a second epoch."""
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    data = load_tfrecord(path)
    data.fingerprint()
    count = len(data.train)
    sampler = Sampler(count, seed=0)
    data.train.read(sampler.indices(np.arange(256)))
    seconds = time.perf_counter() - started
    for first in range(count - 10_000, count + 10_000, 250):  # touches most of the index's pages
        data.train.read(sampler.indices(np.arange(first, first + 250)))
    return count, seconds, (psutil.Process().memory_info().rss - before) / count


def read_rate(path, block, from_disk):
    data = load_tfrecord(path)
    os.sync()
    for file in Path(path).iterdir():
        with file.open("rb") as content:
            os.posix_fadvise(content.fileno(), 0, 0, os.POSIX_FADV_DONTNEED) if from_disk else content.read()
    batches = np.array_split(Sampler(len(data.train), 0, block).indices(np.arange(len(data.train))), 100)
    started = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(data.readers) as pool:
        count = sum(pool.map(lambda indices: len(data.train.read(indices)[1]), batches))
    return count / (time.perf_counter() - started)


def in_a_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="*", default=[1_300_000, 13_000_000])
    parser.add_argument("--scratch", help="a folder on the file system to measure; it needs 3 GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for count in options.counts:
            path = write(Path(scratch, str(count)), count, 16, SHARDS)
            (_, first, _), (count, again, memory) = (in_a_new_process(start_up, path) for _ in range(2))
            print(f"{count:,} records: first start {first:.1f} s, next {again:.2f} s, {memory:.1f} bytes a record")
        path = write(Path(scratch, "large"), 12_800, IMAGENET_BYTES, 16)
        for block, from_disk in ((1, False), (1, True), (32, True)):
            origin = "the disk" if from_disk else "memory"
            print(
                f"110 kB records from {origin}, in blocks of {block}: {read_rate(path, block, from_disk):,.0f} a second"
            )


if __name__ == "__main__":
    main()
