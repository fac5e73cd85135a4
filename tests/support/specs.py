"""Built-in models for inputs of a given shape, with no data set."""

from types import SimpleNamespace

import numpy as np

from distamp.config.schema import CHOICES
from distamp.data.source import Spec
from distamp.models import build_model


def build(shape, outputs, **config):
    spec = Spec(shape, np.dtype("int64" if config["name"] == "gpt" else "float32"))
    return build_model(CHOICES["model"](config), SimpleNamespace(input_specs=spec, num_outputs=outputs))
