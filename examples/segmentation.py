"""A label for each pixel, with some pixels unlabelled, scored by mean IoU. The loss counts outlines more.

horovodrun -np 2 python examples/segmentation.py
"""

from pathlib import Path

import distamp  # isort: skip  (first, since TensorFlow reads its settings as it is imported)

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from distamp.data import ArraySource, DataSet

UNLABELLED = 255


class Config(distamp.Config):
    outline_weight: float = 3.0


def shapes(examples=1000, size=24):
    """Made-up pictures of a reddish box and a greenish disc on noise. A stripe of each has no labels."""
    random = np.random.default_rng(0)
    rows, columns = np.mgrid[:size, :size]
    masks = np.zeros((examples, size, size), np.int32)
    for mask, (y, x, v, u, stripe) in zip(masks, random.integers(2, size - 2, (examples, 5)), strict=True):
        mask[np.maximum(abs(rows - y), abs(columns - x)) < size // 5] = 1
        mask[np.hypot(rows - v, columns - u) < size // 4] = 2
        mask[:, :stripe][: size // 4] += 3
    colours = np.array([[60, 60, 60], [150, 60, 60], [60, 150, 60]])
    images = (colours[masks % 3] + random.integers(100, size=(*masks.shape, 3))).astype(np.uint8)
    masks[masks > 2] = UNLABELLED
    held = examples // 5
    return DataSet(ArraySource(images[held:], masks[held:]), ArraySource(images[:held], masks[:held]), num_outputs=3)


def build(input_shape, num_outputs):
    stack = [layers.Conv2D(16, 3, padding="same", activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input(input_shape), *stack, layers.Conv2D(num_outputs, 1)])


def train(run):
    config = run.config
    data = distamp.load_data(config.data)
    plan = run.plan(examples=len(data.train))

    model = distamp.build_model(config.model, data)
    task = distamp.build_task(config.task)
    optimizer = distamp.DistributedOptimizer(distamp.build_optimizer(config.optimizer, plan))

    def loss(batch):
        batch = distamp.augment(batch, config.data.augment)  # which moves the masks with the images
        outputs = model(batch.inputs, training=True)
        weights = tf.where(batch.targets != tf.roll(batch.targets, 1, axis=2), config.outline_weight, 1.0)
        if batch.weights is not None:  # 0 where a crop has reached over the edge
            weights *= batch.weights
        return task.loss(outputs, batch.targets, weights), task.metrics(outputs, batch.targets)

    step = distamp.TrainStep(model, optimizer, loss)
    run.track(model=model, optimizer=optimizer)

    for batch in run.batches(data.train):
        run.log(step(batch))
        if run.is_due("eval"):
            run.report(run.evaluate(model, task, data.test))


if __name__ == "__main__":
    distamp.main(train, Config, Path(__file__).with_suffix(".yaml"))
