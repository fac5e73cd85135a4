"""Trains a model on any number of ranks. This is the file to fork; examples/ has some forks.

python train.py [CONFIG.yaml] [key=value ...]
horovodrun -np 8 python train.py configs/fashion_mnist.yaml
python train.py --dry-run --ranks 512
"""

from __future__ import annotations  # so that a config error or a dry run does not wait for TensorFlow

from typing import Any

import distamp


class Config(distamp.Config):
    """Keys of your own go here. They are checked, can be overridden, and are saved with the run."""


def train(run: distamp.Run) -> None:
    config = run.config
    data = distamp.load_data(config.data)
    plan = run.plan(examples=len(data.train))  # global batch, learning rate and steps for these ranks

    model = distamp.build_model(config.model, data)  # plain Keras, with fp32 weights and half-precision arithmetic
    task = distamp.build_task(config.task)
    optimizer = distamp.DistributedOptimizer(distamp.build_optimizer(config.optimizer, plan))

    def loss(batch: distamp.Batch) -> Any:
        """The loss of one micro-batch, and a dict of numbers to log."""
        batch = distamp.augment(batch, config.data.augment)
        outputs = model(batch.inputs, training=True)
        return task.loss(outputs, batch.targets), task.metrics(outputs, batch.targets)

    step = distamp.TrainStep(model, optimizer, loss)  # scales the loss, averages the gradients, updates or skips
    run.track(model=model, optimizer=optimizer)  # saved, restored, and compared between ranks

    for batch in run.batches(data.train):  # resumes, saves, stops on a signal, and watches for hangs
        run.log(step(batch))
        if run.is_due("eval"):
            run.report(run.evaluate(model, task, data.test))


if __name__ == "__main__":
    distamp.main(train, Config)
