"""Models and hooks as a user would write them, named in configs by import path."""

import itertools
import time

import keras
import numpy as np
from keras import layers

import distamp
import reference
from distamp.tasks import Classification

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


def partly_fp32(input_shape, num_outputs, count, dtype="float32"):
    """The first `count` of its two dense layers ignore the run's precision."""
    first, second = ([dtype] * count + [None] * 2)[:2]
    dense = [
        layers.Dense(16, "relu", dtype=first, name="first"),
        layers.Dense(num_outputs, dtype=second, name="second"),
    ]
    return keras.Sequential([keras.Input(input_shape), layers.Flatten(), *dense])


def with_a_steep_middle(input_shape, num_outputs):
    """Gradients grow a thousandfold on their way back from the last layer to the middle one."""
    middle = layers.Dense(8, kernel_initializer=keras.initializers.RandomNormal(stddev=1e-4), name="middle")
    stack = [layers.Dense(8), middle, layers.Rescaling(1000), layers.Dense(num_outputs)]
    return keras.Sequential([keras.Input(input_shape), *stack])


def pooled(input_shape, num_outputs):
    stack = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(num_outputs)]
    return keras.Sequential([keras.Input(input_shape), *stack])


class FailingData:
    """One read fails, or none, while others are still under way."""

    num_outputs, readers = 2, 3

    def __init__(self, fails_at=None):
        self.fails_at, self.reads, self.train, self.test = fails_at, itertools.count(), self, self

    def __len__(self):
        return 3200

    def read(self, indices, seeds=None):
        if seeds is not None:
            if next(self.reads) == self.fails_at:
                raise OSError("the disk is on fire")
            time.sleep(0.3)
        return np.zeros((len(indices), 70_000)), indices % 2


class SlowData:
    """A class of the user's own, with NumPy preprocessing. It is slow on rank 1."""

    num_outputs = 2

    def __init__(self, seconds):
        self.seconds, self.train, self.test = seconds, self, self

    def __len__(self):
        return 32

    def read(self, indices, seeds=None):
        if seeds is None:
            return np.zeros((len(indices), 70_000)), indices % 2  # so large that each batch is read alone
        time.sleep(self.seconds * distamp.init().rank)
        return [np.full(70_000, np.random.default_rng(seed).normal(0, 1e-3)) for seed in seeds], indices % 2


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


class NotANumber:
    def loss(self, outputs, targets):
        return outputs * np.nan


class Watch:
    def on_start(self, run):
        SEEN.update(run=run, events=[], seeds=[], first_weights=run.model.get_weights())
        SEEN["first_slots"] = [variable.numpy() for variable in run.optimizer.inner_optimizer.variables]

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
    def __init__(self, rank=None, step=2):
        self.rank, self.step = rank, step

    def before_step(self, run):
        if self.rank in (None, run.cluster.rank) and run.step == self.step:
            raise OSError("the disk is on fire")


class Misspelt:
    def after_steps(self, run):
        raise AssertionError


class Finish:
    """On the last rank alone, after `step` or else at the first evaluation."""

    def __init__(self, step=None):
        self.step = step

    def after_step(self, run):
        if run.step == self.step and run.cluster.rank == run.cluster.size - 1:
            run.finish()

    def on_eval(self, run, record):
        if self.step is None and run.cluster.rank == run.cluster.size - 1:
            run.finish()


class Unfreeze:
    def __init__(self, step):
        self.step = step

    def after_step(self, run):
        if run.step == self.step:
            run.model.layers[2].trainable = True


class Squared:
    def loss(self, outputs, targets):
        return keras.ops.mean((outputs - targets) ** 2, axis=-1)

    def metrics(self, outputs, targets):
        return {}


class SquaredByHand(Squared):
    def loss(self, outputs, targets):
        return (outputs[:, 0] - targets) ** 2


class WholeConfusion(Classification):
    def metrics(self, outputs, targets):
        return {"confusion": keras.ops.transpose(keras.ops.one_hot(targets, 10)) @ keras.ops.softmax(outputs)}


class ConfusionByExample(Classification):
    def metrics(self, outputs, targets):
        true, predicted = keras.ops.one_hot(targets, 3), keras.ops.one_hot(keras.ops.argmax(outputs, -1), 3)
        return {"confusion": true[:, :, None] * predicted[:, None, :]}


class LargestOutput(keras.Metric):
    def __init__(self):
        super().__init__()
        self.largest = self.add_variable((), "zeros")

    def update_state(self, targets, outputs):
        self.largest.assign(keras.ops.maximum(self.largest, keras.ops.max(outputs)))

    def result(self):
        return self.largest


def given_data():
    return SEEN["data"]()


def tagger(input_shape, num_outputs):
    tokens, unused = keras.Input(input_shape[0], dtype="int64"), keras.Input(input_shape[1])
    return keras.Model((tokens, unused), layers.Embedding(5, num_outputs)(tokens) + 0 * unused[:, None, None])


def being_edited(input_shape, num_outputs):
    edits = {"activation": "relu", "rate": 0.1, "gain": 1} | SEEN.get("edits", {})

    class Gain(keras.Layer):
        def call(self, x):
            return x * edits["gain"]

    stack = [layers.Dense(16, edits["activation"]), layers.Dropout(edits["rate"]), Gain(), layers.Dense(num_outputs)]
    return keras.Sequential([keras.Input(input_shape), layers.Flatten(), *stack])
