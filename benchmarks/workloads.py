"""What is timed. Every contender trains the same stock Keras model on the same arrays."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

EXAMPLES = 4096
LEARNING_RATE = 0.001
WEIGHT_DECAY = 0.01


class Workload(NamedTuple):
    model: str  # an import path, called as build(input_shape, num_outputs)
    shape: tuple[int, int, int]
    batch: int  # on each rank
    steps: int


WORKLOADS = {
    "mlp": Workload("distamp.models.mlp:mlp", (28, 28, 1), 128, 200),
    "cnn": Workload("distamp.models.cnn:cnn", (28, 28, 1), 64, 150),
    "resnet20": Workload("distamp.models.resnet:resnet20", (32, 32, 3), 64, 25),
    # Not distamp's models, and not tuned on: one whose step is all overhead, and one with 150 layers.
    "tiny": Workload("workloads:tiny", (8, 8, 1), 32, 2500),
    "mobilenet": Workload("workloads:mobilenet", (64, 64, 3), 16, 25),
}


def tiny(input_shape, num_outputs):
    import keras

    layers = [keras.layers.Flatten(), keras.layers.Dense(64, "relu"), keras.layers.Dense(num_outputs)]
    return keras.Sequential([keras.Input(input_shape), *layers])


def mobilenet(input_shape, num_outputs):
    import keras

    return keras.applications.MobileNetV2(input_shape, weights=None, classes=num_outputs, classifier_activation=None)


def write_arrays(workload: Workload, path: Path) -> None:
    random = np.random.RandomState(0)
    x, y = random.randint(256, size=(EXAMPLES, *workload.shape), dtype=np.uint8), random.randint(10, size=EXAMPLES)
    np.savez(path, x_train=x, y_train=y, x_test=x[:16], y_test=y[:16])


def from_command_line():
    """The workload, precision, training arrays and result folder that compare.py passes to a contender."""
    name, precision, arrays, folder = sys.argv[1:]
    with np.load(arrays) as archive:
        return WORKLOADS[name], precision, (archive["x_train"], archive["y_train"]), Path(folder)


def report(folder: Path, examples: int, seconds: float) -> None:
    """In the form of train.py's summary. Like it, contenders leave out their first step, which compiles."""
    folder.mkdir()
    (folder / "summary.json").write_text(json.dumps({"examples_per_second": examples / seconds}))
