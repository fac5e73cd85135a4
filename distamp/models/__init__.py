"""Plain single-device Keras models. A builder takes (input_shape, num_outputs, **options), and gives logits."""

import functools

import keras

from distamp.config.fields import Named
from distamp.config.imports import construct, resolve
from distamp.config.schema import is_application
from distamp.errors import DistampError
from distamp.models.alexnet import alexnet
from distamp.models.applications import with_new_head
from distamp.models.cnn import cnn
from distamp.models.googlenet import googlenet
from distamp.models.gpt import gpt
from distamp.models.mlp import mlp
from distamp.models.resnet import resnet20, resnet50

BUILT_INS = {builder.__name__: builder for builder in (cnn, mlp, resnet20, resnet50, alexnet, googlenet, gpt)}


def build_model(config: Named, input_shape: tuple[int, ...], num_outputs: int, *, seed: int = 0) -> keras.Model:
    keras.utils.set_random_seed(seed)
    built_ins = dict(BUILT_INS)
    if is_application(config.name):
        built_ins[config.name] = functools.partial(with_new_head, resolve("model", config.name))
    model = construct("model", config.name, built_ins, input_shape, num_outputs, **config.options())
    if not isinstance(model, keras.Model):
        raise DistampError(f"model.name: {config.name} should return a keras.Model, not {model!r:.80}")
    output = model(keras.KerasTensor((None, *input_shape)))  # which also makes a subclassed model's weights
    if not isinstance(output, keras.KerasTensor) or output.shape[-1] != num_outputs:
        found = getattr(output, "shape", "several outputs")
        raise DistampError(f"model.name: {config.name} should give {num_outputs} logits an example, not {found}")
    if _ends_in_softmax(model):
        raise DistampError(f"model.name: {config.name} should give logits; remove its last softmax")
    if not model.trainable_weights:
        raise DistampError(f"model.name: {config.name} has no trainable weights")
    return model


def synchronize_batch_norm(model: keras.Model) -> None:
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.synchronized = True


def _ends_in_softmax(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Sequential | keras.Function):  # only there is the last layer known
        return bool(layer.layers) and _ends_in_softmax(layer.layers[-1])
    return isinstance(layer, keras.layers.Softmax) or getattr(layer, "activation", None) is keras.activations.softmax
