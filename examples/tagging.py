"""Tags each character of lines of different lengths, which come from a tf.data pipeline.

horovodrun -np 2 python examples/tagging.py
"""

from pathlib import Path

import distamp  # isort: skip  (first, since TensorFlow reads its settings as it is imported)

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from distamp.data import DataSet

WORDS = "the a cat dog sat ran on under mat tree quickly home".split()  # noqa: SIM905


def sentences(examples=2000):
    """Made up. The model sees a line without its spaces, and tags the letters that began a word."""
    random = np.random.default_rng(0)

    def tagged(line):
        letters = tf.strings.unicode_decode(tf.strings.split(line), "UTF-8")
        starts = tf.scatter_nd(
            letters.row_starts()[:, None], tf.ones(letters.nrows(), tf.int32), [tf.size(letters, tf.int64)]
        )
        return letters.flat_values, starts

    def split(count):
        lines = [" ".join(random.choice(WORDS, random.integers(2, 14))) for _ in range(count)]
        return tf.data.Dataset.from_tensor_slices(lines).map(tagged)  # distamp shuffles, shards, pads and batches

    return DataSet(split(examples), split(examples // 4), num_outputs=2)


def build(input_shape, num_outputs):
    """Each letter sees only those before it, so the padding after a line changes nothing."""
    stack = [layers.Embedding(128, 16), layers.Conv1D(64, 8, padding="causal", activation="relu")]
    return keras.Sequential([keras.Input(input_shape, dtype="int32"), *stack, layers.Dense(num_outputs)])


def train(run):
    config = run.config
    data = distamp.load_data(config.data)
    plan = run.plan(examples=len(data.train))

    model = distamp.build_model(config.model, data)
    task = distamp.build_task(config.task)
    optimizer = distamp.DistributedOptimizer(distamp.build_optimizer(config.optimizer, plan))

    def loss(batch):
        outputs = model(batch.inputs, training=True)
        # The batch's weights are 0 for padding, so the task's means are over the real letters of all ranks.
        logs = {"padding": 1 - tf.reduce_mean(batch.weights), **task.metrics(outputs, batch.targets)}
        return task.loss(outputs, batch.targets), logs

    step = distamp.TrainStep(model, optimizer, loss)
    run.track(model=model, optimizer=optimizer)

    for batch in run.batches(data.train):
        run.log(step(batch))
        if run.is_due("eval"):
            run.report(run.evaluate(model, task, data.test))


if __name__ == "__main__":
    distamp.main(train, default=Path(__file__).with_suffix(".yaml"))
