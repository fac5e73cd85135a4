"""Plain single-device Keras models. A builder takes (input_shape, num_outputs, **options), and gives logits."""

import keras

from distamp.config.fields import Named
from distamp.config.imports import construct
from distamp.errors import DistampError
from distamp.models.cnn import cnn
from distamp.models.mlp import mlp
from distamp.models.resnet import resnet20

BUILT_INS = {"cnn": cnn, "mlp": mlp, "resnet20": resnet20}


def build_model(config: Named, input_shape: tuple[int, ...], num_outputs: int, *, seed: int = 0) -> keras.Model:
    keras.utils.set_random_seed(seed)
    model = construct("model", config.name, BUILT_INS, input_shape, num_outputs, **config.options())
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


def _ends_in_softmax(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Sequential | keras.Function):  # only there is the last layer known
        return bool(layer.layers) and _ends_in_softmax(layer.layers[-1])
    return isinstance(layer, keras.layers.Softmax) or getattr(layer, "activation", None) is keras.activations.softmax
