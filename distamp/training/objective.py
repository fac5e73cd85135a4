"""Joins a model and a task into what the step minimises and what evaluation sums."""

from dataclasses import dataclass

import keras
import tensorflow as tf

from distamp.config import schema
from distamp.data.augment import augment, to_model_input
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
        outputs = self._outputs(augment(inputs, draws, self.augmentation), training=True)
        penalties = [tf.reduce_sum(tf.cast(penalty, tf.float32)) for penalty in self.model.losses]
        return sum(penalties, start=tf.reduce_mean(self.task.loss(outputs, targets)))

    def evaluation_sums(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Each metric's sum over the real examples, and their number."""
        inputs, targets, is_real = batch
        outputs = self._outputs(inputs, training=False)
        metrics = {"loss": self.task.loss(outputs, targets), **self.task.metrics(outputs, targets)}
        sums = {}
        for name, values in {**metrics, "examples": is_real}.items():
            if values.shape[:1] != is_real.shape:
                raise DistampError(f"task.name: {name} should have a value for each example, not {values.shape}")
            per_example = tf.reduce_mean(tf.reshape(tf.cast(values, tf.float64), [is_real.shape[0], -1]), axis=1)
            sums[name] = tf.reduce_sum(tf.where(is_real, per_example, 0))
        return sums

    def _outputs(self, inputs: tf.Tensor, *, training: bool) -> tf.Tensor:
        return tf.cast(self.model(to_model_input(inputs), training=training), tf.float32)
