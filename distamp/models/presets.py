"""A KerasHub preset as an image classifier, a text classifier or a language model, whichever the data calls for."""

from typing import Any

import keras
import numpy as np

from distamp.data.sources.presets import from_preset
from distamp.errors import DistampError, suggest
from distamp.internals.layers import all_layers
from distamp.models.images import image_input


def keras_hub(
    input_shape: Any,
    num_outputs: int,
    preset: str,
    freeze: bool = False,
    lora_rank: int | None = None,
    lora_layers: list[str] | None = None,
    resize: bool = True,
    length: int | None = None,
    dropout: float | None = None,
    load_weights: bool = True,
) -> keras.Model:
    is_text = isinstance(input_shape, dict) and "token_ids" in input_shape
    is_image = isinstance(input_shape, tuple) and len(input_shape) in (2, 3) and np.ndim(input_shape[0]) == 0
    if not (is_text or is_image) or not isinstance(num_outputs, int):
        raise DistampError(
            f"model.name: keras_hub takes images, strings or a dict with token_ids, and has one output; the data has "
            f"inputs of shape {input_shape} and {num_outputs} outputs"
        )
    if is_text and not num_outputs:
        if dropout is not None or (freeze and not lora_rank):
            raise DistampError("model: dropout and freeze are for a classifier, but a language model has no new head")
        task = from_preset("CausalLM", preset, load_weights=load_weights)
    else:
        head = {"num_classes": num_outputs, "activation": None} | ({} if dropout is None else {"dropout": dropout})
        task = from_preset(
            "TextClassifier" if is_text else "ImageClassifier", preset, load_weights=load_weights, **head
        )
    if lora_rank:
        _add_adapters(task.backbone, lora_rank, lora_layers)
    elif freeze:
        task.backbone.trainable = False
    if not is_text:
        return _with_image_preprocessing(task, input_shape, resize)
    positions = getattr(task.backbone, "max_sequence_length", None)
    if length and positions and length > positions:
        raise DistampError(f"model.length: {preset} takes at most {positions} tokens, not {length}")
    # Training gets its tokens from the data. This preprocessor serves the model's own `predict` and `generate`.
    if length and task.preprocessor:
        task.preprocessor.sequence_length = length
    return task


def _add_adapters(backbone: Any, rank: int, names: list[str] | None) -> None:
    """KerasHub passes over a name that it does not find, and might then train nothing."""
    adaptable = {layer.name for layer in all_layers([backbone]) if hasattr(layer, "enable_lora")}
    for name in {*(names or ())} - adaptable:
        raise DistampError(f"model.lora_layers: the preset has no layer {name}; {suggest(name, adaptable)}")
    backbone.enable_lora(rank, names)
    if not backbone.trainable_weights:
        raise DistampError(f"model.lora_rank needs lora_layers for this preset; {suggest('', adaptable)}")


def _with_image_preprocessing(task: Any, input_shape: tuple[int, ...], resize: bool) -> keras.Model:
    """The preset's converter, made of plain ops: its own may resize bicubically, which XLA cannot."""
    converter = getattr(task.preprocessor, "image_converter", None)
    if converter is None:
        raise DistampError("model.preset does not say how its images are scaled; name a builder of your own")
    inputs, x = image_input(input_shape)
    if x.shape[-1] == 1:
        x = keras.ops.repeat(x, 3, axis=-1)
    if resize and converter.image_size and tuple(converter.image_size) != x.shape[1:3]:
        x = keras.layers.Resizing(*converter.image_size, crop_to_aspect_ratio=converter.crop_to_aspect_ratio)(x)
    needed = task.input.shape
    if any(size not in (None, given) for size, given in zip(needed, x.shape, strict=True)):
        raise DistampError(f"model.preset takes images of shape {needed[1:]}, not {x.shape[1:]}; set model.resize=true")
    scale = 255 * np.asarray(1 if converter.scale is None else converter.scale)  # it expects pixels up to 255
    offset = np.asarray(0 if converter.offset is None else converter.offset)
    return keras.Model(inputs, task(keras.layers.Rescaling(scale.tolist(), offset.tolist())(x)), name=task.name)
