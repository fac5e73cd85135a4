"""Models whose layers have names, or whose head is not simply the last thing in them."""

import keras

import reference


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
