"""Named inputs and two heads: whether a customer leaves, and what one who stays spends. It stops early by AUC.

horovodrun -np 2 python examples/tabular.py
"""

from pathlib import Path

import distamp  # isort: skip  (first, since TensorFlow reads its settings as it is imported)

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from distamp.data import ArraySource, DataSet
from distamp.tasks import Task

TOWNS = 500


class Config(distamp.Config):
    spending_share: float = 0.5  # of the loss


def customers(examples=6000):
    """Made up. Only those who stay have a spending, so that head has weights of its own."""
    random = np.random.default_rng(0)
    of_town = random.normal(size=TOWNS)

    def split(count):
        inputs = {"usage": random.normal(size=(count, 4)), "town": random.integers(TOWNS, size=count)}
        leaves = inputs["usage"][:, 0] + of_town[inputs["town"]] + random.normal(0, 0.5, count) < -0.5
        targets = {"leaves": leaves.astype(np.int64), "spending": inputs["usage"][:, 1:].sum(axis=1) * ~leaves}
        return ArraySource(inputs, targets, weights={"leaves": np.ones(count), "spending": 1.0 * ~leaves})

    return DataSet(split(examples), split(examples // 4), num_outputs={"leaves": 1, "spending": 1})


def build(input_shape, num_outputs):
    inputs = {
        "usage": keras.Input(input_shape["usage"], name="usage"),
        "town": keras.Input(input_shape["town"], dtype="int64", name="town"),
    }
    x = layers.Concatenate()([inputs["usage"], layers.Embedding(TOWNS, 4)(inputs["town"])])
    x = layers.Dense(32, "relu")(x)
    return keras.Model(inputs, {head: layers.Dense(count)(x) for head, count in num_outputs.items()})


class TwoHeads:
    """Each value is named after its head, and so is averaged by that head's weights."""

    def __init__(self, spending_share):
        self.share = spending_share

    def loss(self, outputs, targets):
        leaves = tf.nn.sigmoid_cross_entropy_with_logits(
            tf.cast(targets["leaves"], tf.float32), outputs["leaves"][:, 0]
        )
        spending = tf.square(outputs["spending"][:, 0] - targets["spending"])
        return {"leaves": (1 - self.share) * leaves, "spending": self.share * spending}

    def metrics(self, outputs, targets):
        return {"spending_error": tf.abs(outputs["spending"][:, 0] - targets["spending"])}


def train(run):
    config = run.config
    data = distamp.load_data(config.data)
    plan = run.plan(examples=len(data.train))

    model = distamp.build_model(config.model, data)
    task = Task(TwoHeads(config.spending_share))
    optimizer = distamp.DistributedOptimizer(distamp.build_optimizer(config.optimizer, plan))

    def loss(batch):
        outputs = model(batch.inputs, training=True)
        return task.loss(outputs, batch.targets), task.metrics(outputs, batch.targets)

    step = distamp.TrainStep(model, optimizer, loss)
    run.track(model=model, optimizer=optimizer)

    for batch in run.batches(data.train):
        run.log(step(batch))
        if run.is_due("eval"):
            run.report(run.evaluate(model, task, data.test))


if __name__ == "__main__":
    distamp.main(train, Config, Path(__file__).with_suffix(".yaml"))
