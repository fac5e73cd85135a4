"""Trains a small model to imitate a trained one (Hinton et al. 2015).

python train.py run_dir=runs/teacher
horovodrun -np 2 python examples/distillation.py teacher=runs/teacher
"""

from pathlib import Path

import distamp  # isort: skip  (first, since TensorFlow reads its settings as it is imported)

import pydantic
import tensorflow as tf


class Config(distamp.Config):
    teacher: str  # its run directory
    temperature: float = pydantic.Field(4.0, gt=0)
    teacher_share: float = pydantic.Field(0.5, ge=0, le=1)


def train(run):
    config = run.config
    data = distamp.load_data(config.data)
    plan = run.plan(examples=len(data.train))

    teacher = distamp.load_model(config.teacher)
    model = distamp.build_model(config.model, data)
    task = distamp.build_task(config.task)
    optimizer = distamp.DistributedOptimizer(distamp.build_optimizer(config.optimizer, plan))

    def loss(batch):
        batch = distamp.augment(batch, config.data.augment)
        outputs = tf.cast(model(batch.inputs, training=True), tf.float32)
        wanted = tf.nn.softmax(tf.cast(teacher(batch.inputs), tf.float32) / config.temperature)
        # Times the temperature's square, which keeps its gradient as large as that of the labels.
        imitation = distamp.mean(tf.nn.softmax_cross_entropy_with_logits(wanted, outputs / config.temperature))
        imitation *= config.temperature**2
        total = config.teacher_share * imitation + (1 - config.teacher_share) * task.loss(outputs, batch.targets)
        return total, {"imitation": imitation, **task.metrics(outputs, batch.targets)}

    step = distamp.TrainStep(model, optimizer, loss)
    run.track(model=model, optimizer=optimizer, teacher=teacher)

    for batch in run.batches(data.train):
        run.log(step(batch))
        if run.is_due("eval"):
            run.report(run.evaluate(model, task, data.test))


if __name__ == "__main__":
    distamp.main(train, Config, Path(__file__).with_suffix(".yaml"))
