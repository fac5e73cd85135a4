"""What is timed. Every contender trains the same model on the same files, with the same augmentation and AdamW."""

import itertools
import json
import os
import pkgutil
import resource
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

EXAMPLES = 4096
LEARNING_RATE = 0.001
WEIGHT_DECAY = 0.01
WARM_UP_STEPS = 3  # the first one compiles, and DDP rebuilds its buckets in the second


class Workload(NamedTuple):
    model: str  # an import path, called as build(input_shape, num_outputs)
    data: str  # the source: npz, image_folder or text
    shape: tuple[int, ...]
    classes: int
    batch: int  # on each rank
    steps: int
    augment: tuple[str, ...] = ()


WORKLOADS = {
    "mlp": Workload("distamp.models.mlp:mlp", "npz", (28, 28, 1), 10, 128, 150),
    "cnn": Workload("distamp.models.cnn:cnn", "npz", (28, 28, 1), 10, 64, 120, ("crop", "flip")),
    "resnet20": Workload("distamp.models.resnet:resnet20", "npz", (32, 32, 3), 10, 64, 16, ("crop", "flip")),
    "resnet50": Workload(
        "distamp.models.resnet:resnet50", "image_folder", (224, 224, 3), 2, 4, 12, ("resized_crop", "flip")
    ),
    "gpt": Workload("keras_models:gpt", "text", (128,), 256, 8, 16),
    # Stock Keras, and not distamp's models. The first one's step is all overhead.
    "tiny": Workload("keras_models:tiny", "npz", (8, 8, 1), 10, 32, 2500),
    "mobilenet": Workload("keras_models:mobilenet", "npz", (64, 64, 3), 10, 16, 25),
    "vit": Workload("keras_models:vit", "npz", (32, 32, 3), 10, 32, 16),
    "efficientnet": Workload("keras_models:efficientnet", "npz", (64, 64, 3), 10, 16, 16),
    "lstm": Workload("keras_models:lstm", "text", (64,), 256, 32, 30),
    # Never profiled or tuned for.
    "convnet": Workload("unseen_models:convnet", "npz", (32, 32, 3), 10, 64, 50),
    "densenet": Workload("unseen_models:densenet", "npz", (32, 32, 3), 10, 16, 30),
    "unet": Workload("unseen_models:unet", "npz", (32, 32, 3), 10, 16, 36),
    "mixer": Workload("unseen_models:mixer", "npz", (32, 32, 3), 10, 16, 55),
    "convnext": Workload("unseen_models:convnext", "npz", (64, 64, 3), 10, 16, 45),
    "graphnet": Workload("unseen_models:graphnet", "npz", (32, 32, 3), 10, 64, 50),
    "wavenet": Workload("unseen_models:wavenet", "text", (256,), 256, 8, 55),
    "conformer": Workload("unseen_models:conformer", "text", (100,), 256, 8, 45),
    "wide": Workload("keras_models:wide", "npz", (8, 8, 1), 10, 4, 8),  # for slow_link.py
}
TUNED = ("mlp", "cnn", "resnet20", "resnet50", "gpt", "tiny", "lstm")
UNSEEN = ("convnet", "densenet", "unet", "mixer", "convnext", "graphnet", "wavenet", "conformer")
# For GPUs: each built-in model with its input, its outputs and a usual batch.
FULL_SIZE = {
    "resnet50": ((224, 224, 3), 1000, 256),
    "googlenet": ((224, 224, 3), 1000, 256),
    "alexnet": ((224, 224, 3), 1000, 256),
    "gpt": ((1024,), 50257, 16),
}


def write_data(workload: Workload, folder: Path, photos: Path | None) -> Path:
    random = np.random.RandomState(0)
    if workload.data == "npz":
        x, y = random.randint(256, size=(EXAMPLES, *workload.shape), dtype=np.uint8), random.randint(10, size=EXAMPLES)
        np.savez(folder / "arrays.npz", x_train=x, y_train=y, x_test=x[:2], y_test=y[:2])
        return folder / "arrays.npz"
    if workload.data == "text":
        random.randint(32, 127, size=EXAMPLES * workload.shape[0], dtype=np.uint8).tofile(folder / "text.txt")
        return folder / "text.txt"
    if not photos:
        sys.exit("this workload needs --photos, a folder of real JPEGs")
    for number, photo in zip(range(512), itertools.cycle(sorted(photos.resolve().iterdir()))):
        link = folder / "images" / ("val" if number < 2 else "train") / str(number % 2) / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photo)
    return folder / "images"


def read_data(workload: Workload, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The training set for a peer: inputs or file names, and targets."""
    if workload.data == "npz":
        with np.load(path) as archive:
            return archive["x_train"], archive["y_train"]
    if workload.data == "text":
        tokens = np.fromfile(path, np.uint8).astype(np.int64)
        return tokens.reshape(-1, *workload.shape), np.roll(tokens, -1).reshape(-1, *workload.shape)
    files = sorted(path.glob("train/*/*.jpg"))
    return np.array(list(map(str, files))), np.array([int(file.parent.name) for file in files])


class Trial(NamedTuple):
    """What compare.py asks of a contender."""

    name: str
    precision: str
    data: Path
    result: Path
    options: list[str]

    @classmethod
    def from_command_line(cls):
        name, precision, data, result, *options = sys.argv[1:]
        if ranks := int(os.environ.get("PEER_RANKS", 0)):  # the binding that distamp gives its own ranks
            rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
            pkgutil.resolve_name("distamp.cluster.hardware:bind")(rank, [os.sched_getaffinity(0)] * ranks)
        return cls(name, precision, Path(data), Path(result), options)

    @property
    def workload(self):
        return WORKLOADS[self.name]

    def time(self, step, rank, ranks):
        """`step` takes one update, with its input, and returns when that is done."""
        clock = Clock(self.result, self.workload.steps)
        for _ in range(WARM_UP_STEPS + self.workload.steps):
            step()
            clock.tick(rank, self.workload.batch * ranks)


class Clock:
    """Told of each finished step, it writes the result after the last. It is also a hook for train.py."""

    def __init__(self, result, steps):
        self.result, self.steps, self.times = Path(result), steps, []

    def tick(self, rank, global_batch):
        self.times.append(time.time())
        if rank == 0 and len(self.times) == WARM_UP_STEPS + self.steps:
            figures = {
                "examples_per_second": self.steps * global_batch / (self.times[-1] - self.times[WARM_UP_STEPS - 1]),
                "first_step_at": self.times[0],
                "peak_memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            }
            self.result.write_text(json.dumps(figures))

    def after_step(self, run):
        self.tick(run.cluster.rank, run.plan.global_batch)
