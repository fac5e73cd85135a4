"""Times the input alone, with its augmentation, against a per-example `map` pipeline, on this process's cores.

python benchmarks/input_pipeline.py --photos FOLDER_OF_JPEGS
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import distamp
from compare import spread
from workloads import WORKLOADS, write_data

cluster = distamp.init()

import tensorflow as tf  # noqa: E402

import keras_peer  # noqa: E402
from distamp.config.schema import CHOICES  # noqa: E402
from distamp.data import load_data  # noqa: E402
from distamp.data.augment import crop_and_flip  # noqa: E402
from distamp.data.pipeline import Feed, Shard  # noqa: E402
from distamp.internals.compiled import Compiled  # noqa: E402

BATCH, SECONDS, REPEATS = 128, 2, 5


def distamp_batches(workload, path):
    """With the part of the augmentation that the step does, here on the same cores."""
    config = CHOICES["data"]({"name": workload.data, "path": str(path), "augment": list(workload.augment)})
    feed = Feed(load_data(config), config.augment, Shard(0, 1, BATCH), "/CPU:0", cluster.threads)
    augment = Compiled(lambda images, draws: crop_and_flip(images, draws, config.augment), xla=False)
    return (augment(batch.inputs, batch.draws) for batch in feed.training(seed=0, batches=2**40))


def rate(batches):
    for _ in range(8):  # what has been prefetched meanwhile
        next(batches)
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS:
        next(batches)
        count += BATCH
    found = count / (time.perf_counter() - started)
    time.sleep(1)  # its prefetching would take time from the next
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    photos = parser.parse_args().photos
    for name in ("resnet20", "resnet50"):
        workload = WORKLOADS[name]._replace(batch=BATCH)
        with tempfile.TemporaryDirectory() as scratch, tf.device("/CPU:0"):
            path = write_data(workload, Path(scratch), photos)
            streams = {"distamp": distamp_batches(workload, path)}
            streams["map"] = iter(keras_peer.batches(workload, path, fused=False))
            if workload.data == "image_folder":
                streams["map, decoding only the crop"] = iter(keras_peer.batches(workload, path))
            readings = list(zip(*([rate(stream) for stream in streams.values()] for _ in range(REPEATS)), strict=True))
            del streams[next(iter(streams))]
        print(f"{workload.data}, {', '.join(workload.augment)}: distamp {spread(readings[0])} examples/s")
        for peer, rates in zip(streams, readings[1:], strict=True):
            print(f"  {peer}: {spread(rates)}, so {statistics.median(readings[0]) / statistics.median(rates):.2f}x")


if __name__ == "__main__":
    main()
