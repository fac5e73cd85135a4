"""Sources, the sampler and the pipeline. Sources are plain NumPy, and load without TensorFlow."""

import dataclasses
from typing import Any

import numpy as np

from distamp.config import schema
from distamp.config.fields import Named
from distamp.config.imports import construct
from distamp.data.source import ArraySource, DataSet, EncodedImages, Source
from distamp.data.sources import BUILT_INS
from distamp.data.tokenized import tokenized
from distamp.errors import DistampError
from distamp.structure import leaves, named_leaves

__all__ = ["ArraySource", "DataSet", "EncodedImages", "Source", "load_data"]

_CLASSES_NAMED = 12
_preloaded: list[tuple[schema.Data, DataSet]] = []


def preload(config: schema.Config) -> None:
    """Reads built-in data before the job is joined, so that its errors come at once, and a restart finds it loaded."""
    _preloaded.clear()
    if config.data.name in BUILT_INS and not getattr(config.data, "parse", None):  # a parser makes tensors
        _preloaded.append((config.data, load_data(config.data, config.task)))


def load_data(config: schema.Data, task: Named | None = None) -> DataSet:
    """The `task` tells what the targets in a file of arrays are."""
    if _preloaded and _preloaded[0][0] is config:
        return _preloaded[0][1]
    options = config.options("augment")
    if config.name == "npz" and task:
        options |= {"task": task.name, "ignore_label": getattr(task, "ignore_label", None)}
    made = construct("data", config.name, BUILT_INS, **options)
    names = [field.name for field in dataclasses.fields(DataSet) if hasattr(made, field.name)]
    if not {*names} >= {"train", "test", "num_outputs"}:
        raise DistampError(
            f"data.name: {config.name} should give a distamp.data.DataSet, or an object with its train, test and "
            f"num_outputs, not {made!r:.80}"
        )
    data = DataSet(**{name: getattr(made, name) for name in names})
    _check_augmentation(config.augment, data)
    return tokenized(data, config.paired_preset())


def describe_data(data: DataSet) -> list[str]:
    """So that a folder which has been misread shows at the start."""
    line = f"data           {len(data.train):,} training examples"
    if data.test is not data.train:
        line += f" and {len(data.test):,} test examples" + (f" ({data.test_origin})" if data.test_origin else "")
    names = [str(name) for name in data.class_names]
    if not names:
        return [line, f"outputs        {data.num_outputs}"] if data.num_outputs else [line]
    more = ", ..." if len(names) > _CLASSES_NAMED else ""
    return [line, f"classes        {len(names)}: {', '.join(names[:_CLASSES_NAMED])}{more}"]


def _check_augmentation(augment: schema.Augment, data: DataSet) -> None:
    inputs = leaves(data.input_specs)
    images = [spec for spec in inputs if len(spec.shape) == 3]
    changed = inputs if len(inputs) == 1 else images
    if augment.flip or augment.crop or augment.cutout or augment.cutmix:
        _check_images(images, data)
    if augment.mixup and len(changed) < len(inputs):
        raise DistampError("data.augment.mixup blends images, but some of the inputs are none; remove it")
    for spec in changed:
        if (augment.mixup or augment.cutmix or augment.cutout) and spec.dtype.kind != "f" and spec.dtype != np.uint8:
            raise DistampError(f"data.augment cannot blend inputs of type {spec.dtype}; give uint8 images or floats")
        for values in (augment.normalize.mean, augment.normalize.std) if augment.normalize else ():
            if len(values) not in (1, *spec.shape[-1:]):
                raise DistampError(
                    f"data.augment.normalize has {len(values)} values, but the inputs have shape {spec.shape}"
                )
    if (augment.resized_crop or augment.center_crop) and not isinstance(data.train, EncodedImages):
        raise DistampError(
            "data.augment: resized_crop and center_crop act while files are decoded; for arrays, use crop"
        )


def _check_images(images: list[Any], data: DataSet) -> None:
    sizes = {spec.shape[:2] for spec in images}
    if len(sizes) != 1 or None in images[0].shape:
        raise DistampError(f"data.augment needs images of one shape (height, width, channels), not {data.input_shape}")
    height, width, channels = images[0].shape
    if height in (1, 3) and min(width, channels) > 4:
        raise DistampError(f"data.augment needs channels last, not {images[0].shape}; use np.moveaxis(images, 1, -1)")
    for name, spec in named_leaves(data.specs[1]):
        if len(spec.shape) >= 2 and spec.shape[:2] not in sizes:
            raise DistampError(
                f"data.augment would move the images of {height} x {width} pixels, but cannot move the targets "
                f"{name} of shape {spec.shape} with them; give those the images' size, or augment in your source"
            )
