"""Every optimizer that Keras ships, and what it does alone on the whole batch."""

import inspect

import keras
import tensorflow as tf
from keras.optimizers import SGD, Adam, MultiOptimizer, OptimizerMap
from keras.optimizers.schedules import ExponentialDecay

import reference
from fine_tuning import named_mlp

X, Y = reference.examples(48)
BATCHES = reference.stream(X, Y, 12, 4)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
NOT_ALONE = (keras.Optimizer, MultiOptimizer, keras.optimizers.LossScaleOptimizer)


def by_map(**options):
    head = Adam(ExponentialDecay(0.05, 1, 0.5), **options)
    return MultiOptimizer(OptimizerMap(SGD(0.1, 0.9, clipnorm=0.1, weight_decay=0.1), {".*head/.*": head}))


def by_function():
    parts = [keras.optimizers.Nadam(0.01), keras.optimizers.RMSprop(0.01)]
    return MultiOptimizer(lambda variable: parts["bias" in variable.path])


MAKERS = {
    name: lambda kind=kind: kind(0.01, weight_decay=0.1)
    for name, kind in inspect.getmembers(keras.optimizers, inspect.isclass)
    if issubclass(kind, keras.Optimizer) and kind not in NOT_ALONE
} | {"MultiOptimizer": by_map, "MultiOptimizer by a function": by_function}


def plain(optimizer, batches=BATCHES, model=None):
    model = model or named_mlp()
    for x, y in batches:
        with tf.GradientTape() as tape:
            loss = LOSS(y, model(x))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return model
