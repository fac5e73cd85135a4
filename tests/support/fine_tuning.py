"""Models whose layers have names or whose head is hard to find, and data of a user's own."""

import keras
import numpy as np
import tensorflow as tf

import reference
from distamp.data import DataSet


def named_mlp(input_shape=(reference.FEATURES,), num_outputs=reference.CLASSES):
    layers = [keras.layers.Dense(reference.HIDDEN, "tanh", name="body"), keras.layers.Dense(num_outputs, name="head")]
    model = keras.Sequential([keras.Input(input_shape), *layers])
    model.set_weights(reference.initial_weights())
    return model


def nested(input_shape, num_outputs):
    """Its head is inside another model, and is followed by a layer without weights."""
    inputs, dense = keras.Input(input_shape), keras.layers.Dense
    top = keras.Sequential([dense(5), keras.layers.BatchNormalization(), dense(num_outputs)])
    return keras.Model(inputs, keras.layers.Identity()(top(dense(4)(inputs))))


class _Words:
    """Raw strings with weights. In training each is chosen at random, and fits its label."""

    def __len__(self):
        return 8

    def read(self, indices, seeds=None):
        labels = np.int64((indices if seeds is None else seeds) % 2)
        return (
            [("iron" if label else "fig") if seeds is not None else "tin" for label in labels],
            labels,
            np.ones(len(labels)),
        )


def words():
    return DataSet(_Words(), _Words(), 2)


def regression_pipeline():
    x, _ = reference.examples(10)
    examples = tf.data.Dataset.from_tensor_slices(x).map(lambda row: (2 * row, tf.reduce_sum(row)))
    return DataSet(examples, examples.take(7), 1)


def with_a_frozen_layer(input_shape, num_outputs):
    """The frozen kernel is large enough to be stored apart from the checkpoints."""
    layers = keras.layers
    body = [layers.Flatten(), layers.Dense(96, trainable=False), layers.Dense(4), layers.BatchNormalization()]
    return keras.Sequential([keras.Input(input_shape), *body, layers.Dense(num_outputs)])
