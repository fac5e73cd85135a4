"""What the optimizer needs to know of a model besides its trainable variables."""

import gc
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def tf_variable(variable: keras.Variable | tf.Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def find_owners(variables: Sequence[keras.Variable]) -> list[keras.Layer]:
    """The layers and models that train only these variables, in an order that all ranks share.

    Keras hands an optimizer nothing but variables, and they do not lead back to their layers. Without
    this search, frozen weights and batch norm statistics would differ between ranks unnoticed.
    """
    position = {id(tf_variable(variable)): index for index, variable in enumerate(variables)}
    gc.collect()
    found = []
    for layer in [thing for thing in gc.get_objects() if issubclass(type(thing), keras.Layer)]:
        positions = [position.get(id(tf_variable(v)), -1) for v in layer.trainable_weights]
        if positions and min(positions) >= 0:
            found.append((min(positions), -len(layer.variables), layer))
    return [layer for *_, layer in sorted(found, key=lambda entry: entry[:2])]


def all_layers(models: Iterable[keras.Layer]) -> list[keras.Layer]:
    return unique(layer for model in models for layer in model._flatten_layers())


def unique(things: Iterable[Any]) -> list[Any]:
    return list({id(thing): thing for thing in things}.values())


def computes_in_fp16(layers: Iterable[keras.Layer]) -> bool:
    return any(layer.compute_dtype == "float16" for layer in layers)


def moving_statistics(layers: Iterable[keras.Layer]) -> list[keras.Variable]:
    """The weights that a forward pass may change. Frozen layers change none."""
    own = (variable for layer in layers if layer.trainable for variable in layer._non_trainable_variables)
    return unique(variable for variable in own if variable.dtype == "float32")


def random_states(layers: Iterable[keras.Layer]) -> list[keras.Variable]:
    """Dropout's and the like's pairs of a key and a count of draws."""
    return unique(generator.state for layer in layers for generator in layer._seed_generators)


def separate_random_streams(states: Iterable[keras.Variable], rank: int) -> None:
    """Mixes the rank into each key, so that ranks which were seeded alike drop different units."""
    for state in states:
        key, draws = state.numpy()
        state.assign([np.random.SeedSequence([int(key) % 2**32, rank]).generate_state(1)[0] >> 1, draws])
