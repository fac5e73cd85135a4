"""Joins a model and a task into what the step minimises and what evaluation sums."""

from dataclasses import dataclass

import keras
import tensorflow as tf

from distamp.config import schema
from distamp.data import augment
from distamp.errors import DistampError
from distamp.tasks import Task

Batch = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


@dataclass(frozen=True)
class Objective:
    model: keras.Model
    task: Task
    augmentation: schema.Augment

    def training_loss(self, batch: Batch) -> tf.Tensor:
        inputs, targets, draws = batch
        config = self.augmentation
        inputs = augment.to_model_input(augment.crop_and_flip(inputs, draws, config), config.normalize)
        inputs = augment.cut_out(inputs, draws, config.cutout)
        if config.mixup or config.cutmix:
            inputs, share = augment.mix(inputs, draws, config)
            outputs = self._outputs(inputs, training=True)
            own, other = (_per_example(self.task.loss(outputs, each)) for each in (targets, augment.partners(targets)))
            losses = own + share * (other - own)
        else:
            losses = self.task.loss(self._outputs(inputs, training=True), targets)
        penalties = [tf.reduce_sum(tf.cast(penalty, tf.float32)) for penalty in self.model.losses]
        return sum(penalties, start=tf.reduce_mean(losses))

    def evaluation_sums(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Each metric's sum over the real examples, and their number."""
        inputs, targets, is_real = batch
        outputs = self._outputs(augment.to_model_input(inputs, self.augmentation.normalize), training=False)
        metrics = {"loss": self.task.loss(outputs, targets), **self.task.metrics(outputs, targets)}
        sums = {}
        for name, values in {**metrics, "examples": is_real}.items():
            if values.shape[:1] != is_real.shape:
                raise DistampError(f"task.name: {name} should have a value for each example, not {values.shape}")
            sums[name] = tf.reduce_sum(tf.where(is_real, _per_example(tf.cast(values, tf.float64)), 0))
        return sums

    def _outputs(self, inputs: tf.Tensor, *, training: bool) -> tf.Tensor:
        return tf.cast(self.model(inputs, training=training), tf.float32)


def _per_example(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.reshape(values, [values.shape[0], -1]), axis=1)
