"""Models and hooks as a user would write them, named in configs by import path."""

import keras
import numpy as np
from keras import layers

import distamp
import reference

SEEN = {}  # what hooks saw, for tests that train in their own process


def reference_mlp(input_shape=(reference.FEATURES,), num_outputs=reference.CLASSES):
    model = keras.Sequential(
        [keras.Input(input_shape), layers.Dense(reference.HIDDEN, "tanh"), layers.Dense(num_outputs)]
    )
    model.set_weights(reference.initial_weights())
    return model


def normed_mlp(input_shape=(reference.FEATURES,), num_outputs=reference.CLASSES):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(8, "tanh"), layers.BatchNormalization(momentum=0.5)]
    stack += [layers.Dense(8, "tanh"), layers.BatchNormalization(momentum=0.5), layers.Dense(num_outputs)]
    return keras.Sequential([keras.Input(input_shape), *stack])


def different_on_each_rank(input_shape, num_outputs):
    """With batch norm, dropout and a frozen layer."""
    keras.utils.set_random_seed(100 + distamp.init().rank)
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Conv2D(4, 3, trainable=False),
            layers.Conv2D(4, 3),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Dropout(0.2),
            layers.Flatten(),
            layers.Dense(num_outputs),
        ]
    )


def with_softmax(input_shape, num_outputs):
    return keras.Sequential([keras.Input(input_shape), layers.Flatten(), layers.Dense(num_outputs, "softmax")])


def with_one_output(input_shape, num_outputs):
    return keras.Sequential([keras.Input(input_shape), layers.Flatten(), layers.Dense(1)])


class Subclassed(keras.Model):
    def __init__(self, input_shape, num_outputs, width=4):
        super().__init__()
        self.flatten, self.hidden, self.head = (
            layers.Flatten(),
            layers.Dense(width, kernel_regularizer="l2"),
            layers.Dense(num_outputs),
        )

    def call(self, x):
        return self.head(self.hidden(self.flatten(x)))


class Watch:
    def on_start(self, run):
        SEEN.update(run=run, events=[], seeds=[])

    def before_step(self, run):
        SEEN["events"].append(("before", run.step))

    def after_step(self, run):
        SEEN["events"].append(("after", run.step))
        SEEN["seeds"].append(run.seed)


class AddNoise:
    def __init__(self, stddev, only_rank=None):
        self.stddev, self.only_rank = stddev, only_rank

    def after_step(self, run):
        if self.only_rank in (None, run.cluster.rank):
            kernel = run.model.trainable_weights[0]
            kernel.assign_add(np.random.default_rng(run.seed).normal(0, self.stddev, kernel.shape))


class Raise:
    def __init__(self, rank):
        self.rank = rank

    def before_step(self, run):
        if (run.cluster.rank, run.step) == (self.rank, 2):
            raise OSError("the disk is on fire")


class Misspelt:
    def after_steps(self, run):
        raise AssertionError
