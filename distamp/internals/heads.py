"""Finds a model's last layers, by the private record of which layer made each tensor."""

import keras

from distamp.internals.layers import unique


def head_of(model: keras.Layer) -> list[keras.Layer]:
    """For each output the last layer with weights. A subclassed model has no graph, so there it is the last made."""
    outputs = getattr(model, "outputs", None) if isinstance(model, keras.Function | keras.Sequential) else None
    if outputs:
        last = [layer for output in outputs for layer in _nearest_with_weights(output)]
    else:
        last = [layer for layer in getattr(model, "layers", []) if layer.weights][-1:]
    return unique(each for layer in last for each in head_of(layer)) or [model]


def _nearest_with_weights(tensor: keras.KerasTensor) -> list[keras.Layer]:
    operation, node, _ = tensor._keras_history
    if getattr(operation, "weights", None):
        return [operation]
    return [layer for each in operation._inbound_nodes[node].input_tensors for layer in _nearest_with_weights(each)]
