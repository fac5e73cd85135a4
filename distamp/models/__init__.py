"""Plain single-device Keras models. A builder takes (input_shape, num_outputs, **options), and gives logits."""

import functools
from typing import Any

import keras
import numpy as np

from distamp.config.fields import Named
from distamp.config.imports import construct, resolve
from distamp.config.schema import is_application
from distamp.errors import DistampError
from distamp.models import fingerprint
from distamp.models.alexnet import alexnet
from distamp.models.applications import with_new_head
from distamp.models.cnn import cnn
from distamp.models.googlenet import googlenet
from distamp.models.gpt import gpt
from distamp.models.mlp import mlp
from distamp.models.presets import keras_hub
from distamp.models.resnet import resnet20, resnet50
from distamp.structure import leaves, map_leaves, named_leaves

BUILT_INS = {
    builder.__name__: builder for builder in (cnn, mlp, resnet20, resnet50, alexnet, googlenet, gpt, keras_hub)
}


def build_model(config: Named, data: Any, *, pretrained: bool = True) -> keras.Model:
    """`data` is the data set, or anything else with its `input_specs` and `num_outputs`.

    Without `pretrained`, no published weights are fetched, since the caller has its own.
    """
    built_ins, options = dict(BUILT_INS), config.options()
    if config.name == "keras_hub":
        options["load_weights"] = pretrained
    if is_application(config.name):
        built_ins[config.name] = functools.partial(with_new_head, resolve("model", config.name))
        options |= {} if pretrained else {"weights": None}
    is_text = any(spec.dtype.kind in "OSU" for spec in leaves(data.input_specs))
    if config.name in built_ins and is_text:
        raise DistampError(f"model.name: {config.name} takes no strings; name keras_hub, or a builder of your own")
    if config.name in built_ins.keys() - {"keras_hub"} and len(leaves((data.input_specs, data.num_outputs))) > 2:
        raise DistampError(f"model.name: {config.name} has one input and one output; name a builder of your own")
    input_shape = map_leaves(lambda spec: spec.shape, data.input_specs)
    model = construct("model", config.name, built_ins, input_shape, data.num_outputs, **options)
    if not isinstance(model, keras.Model):
        raise DistampError(f"model.name: {config.name} should return a keras.Model, not {model!r:.80}")
    inputs = map_leaves(functools.partial(_as_the_model_gets_it, data.input_specs), data.input_specs)
    _require_outputs(model(inputs), data.num_outputs, config.name)  # the call also makes a subclassed model's weights
    if not model.weights:
        raise DistampError(f"model.name: {config.name} has no weights")
    fingerprint.note_inputs(model, None if config.name in built_ins else inputs)
    return model


def _as_the_model_gets_it(specs: Any, spec: Any) -> keras.KerasTensor:
    is_scaled = spec.dtype == np.uint8 and (spec is specs or len(spec.shape) == 3)
    dtype = "string" if spec.dtype.kind in "OSU" else "float32" if is_scaled else spec.dtype.name
    return keras.KerasTensor((None, *spec.shape), dtype)


def _require_outputs(outputs: Any, num_outputs: Any, name: str) -> None:
    """A model may have further outputs, for a task or a loss of the user's own."""
    found = dict(named_leaves(tuple(outputs) if isinstance(outputs, list) else outputs))
    for head, count in named_leaves(num_outputs):
        if head not in found and (head or len(found) == 1) and len(leaves(num_outputs)) > 1:
            raise DistampError(f"model.name: {name} should have the output {head}, but has {list(found)}")
        shape = getattr(found.get(head), "shape", None)
        if shape is not None and count and count not in (shape[-1], len(shape) == 1):
            raise DistampError(
                f"model.name: {name} should give {count} logits an example{head and f' for {head}'}, not {shape}"
            )
