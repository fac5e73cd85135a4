"""A task turns a model's outputs into a loss and metrics, one value an example."""

from typing import Protocol

import tensorflow as tf

from distamp.config.fields import Named
from distamp.config.imports import construct
from distamp.tasks.classification import Classification
from distamp.tasks.language_model import LanguageModel


class Task(Protocol):
    """It may also have `summarize(means)`, which returns further scores made from the metrics' means."""

    def loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """What training minimises. `outputs` are fp32."""

    def metrics(self, outputs: tf.Tensor, targets: tf.Tensor) -> dict[str, tf.Tensor]:
        """What evaluation averages, besides the loss. An entry named "loss" takes its place."""


def build_task(config: Named) -> Task:
    return construct(
        "task", config.name, {"classification": Classification, "language_model": LanguageModel}, **config.options()
    )
