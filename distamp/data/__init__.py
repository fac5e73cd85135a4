"""Sources, the sampler and the pipeline. Sources are plain NumPy, and load without TensorFlow."""

import dataclasses

import numpy as np

from distamp.config import schema
from distamp.config.imports import construct
from distamp.data.source import ArraySource, DataSet, EncodedImages, Source
from distamp.data.sources import BUILT_INS
from distamp.errors import DistampError

__all__ = ["ArraySource", "DataSet", "EncodedImages", "Source", "load_data"]


def load_data(config: schema.Data) -> DataSet:
    made = construct("data", config.name, BUILT_INS, **config.options("augment"))
    fields = {
        field.name: getattr(made, field.name) for field in dataclasses.fields(DataSet) if hasattr(made, field.name)
    }
    if not fields.keys() >= {"train", "test", "num_outputs"}:
        raise DistampError(
            f"data.name: {config.name} should give a distamp.data.DataSet, or an object with its train, test and "
            f"num_outputs, not {made!r:.80}"
        )
    data = DataSet(**fields)
    for split, source in (("train", data.train), ("test", data.test)):
        if not (hasattr(source, "read") and hasattr(source, "__len__") and len(source)):
            raise DistampError(f"data.name: {split} of {config.name} needs read(indices), and a length above zero")
    _check_augmentation(config.augment, data)
    return data


def _check_augmentation(augment: schema.Augment, data: DataSet) -> None:
    specimen = data.specimen()
    shape = specimen.shape[1:]
    if (augment.flip or augment.crop or augment.cutout or augment.cutmix) and len(shape) != 3:
        raise DistampError(f"data.augment needs images of shape (height, width, channels), not {shape}")
    if (
        (augment.mixup or augment.cutmix or augment.cutout)
        and specimen.dtype.kind != "f"
        and specimen.dtype != np.uint8
    ):
        raise DistampError(f"data.augment cannot blend inputs of type {specimen.dtype}; give uint8 images or floats")
    if (augment.resized_crop or augment.center_crop) and not isinstance(data.train, EncodedImages):
        raise DistampError(
            "data.augment: resized_crop and center_crop act while files are decoded; for arrays, use crop"
        )
    for values in (augment.normalize.mean, augment.normalize.std) if augment.normalize else ():
        if len(values) not in (1, *shape[-1:]):
            raise DistampError(f"data.augment.normalize has {len(values)} values, but the inputs have shape {shape}")
