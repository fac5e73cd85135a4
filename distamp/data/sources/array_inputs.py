"""Checks arrays of inputs in the forms that people store them, and gives images the form that models take."""

from typing import NamedTuple

import numpy as np

from distamp.data.source import Array
from distamp.data.sources.shared_arrays import blocks, converted
from distamp.errors import DistampError

_MOST_CHANNELS = 4


class Stored(NamedTuple):
    array: Array
    origin: str  # the file, and the key in it


def is_channels_first(array: Array) -> bool:
    """Read as (height, width, channels), it would be a few rows of pixels with very many channels."""
    if array.ndim != 4:
        return False
    channels, height, width = array.shape[1:]
    return bool(channels <= _MOST_CHANNELS and channels < height and (width > _MOST_CHANNELS or width == height))


def as_floats(array: Array, origin: str) -> Array:
    floats = converted(array, np.float32)
    rows = floats.reshape(len(floats), -1)
    broken = np.flatnonzero(np.concatenate([~np.isfinite(block).all(axis=1) for block in blocks(rows)]))
    if broken.size:
        value = array[broken[0]].ravel()[~np.isfinite(rows[broken[0]])][0]
        raise DistampError(
            f"{origin} has the value {value} in the example at index {broken[0]}, which is no finite float32; "
            f"fill in or remove such examples ({broken.size} in all)"
        )
    return floats


def as_inputs(stored: Stored, pixel_max: float | None) -> Array:
    array, origin = stored
    if array.ndim == 1:
        array = array[:, np.newaxis]  # a single feature
    if is_channels_first(array):
        array = np.moveaxis(array, 1, -1)
    if pixel_max is None:
        _refuse_unscaled_images(array, origin)
    elif pixel_max != 1:
        array = _scaled(array, origin, pixel_max)
    if array.ndim == 3 and (array.dtype == np.uint8 or pixel_max not in (None, 1)):
        array = array[..., np.newaxis]  # greyscale images
    if array.dtype.kind in "ui":
        return converted(array, np.uint8 if array.dtype == np.uint8 else np.int64)
    return as_floats(array, origin)


def _scaled(array: Array, origin: str, pixel_max: float) -> Array:
    floats = as_floats(array, origin)
    if floats.max() > pixel_max:
        raise DistampError(f"{origin} has values up to {floats.max():g}, but data.pixel_max is {pixel_max:g}")
    if pixel_max == 255 and floats.min() >= 0 and all((np.floor(block) == block).all() for block in blocks(floats)):
        return converted(floats, np.uint8)
    return converted(floats, np.float32, lambda block: block / np.float32(pixel_max))


def _refuse_unscaled_images(array: Array, origin: str) -> None:
    """Only uint8 is divided by 255. For other types, the values cannot tell whether the model scales them itself."""
    has_channels = array.ndim == 4 and array.shape[-1] in (1, 3, 4)
    is_square = array.ndim == 3 and array.shape[1] == array.shape[2] >= 8
    if array.dtype == np.uint8 or not (has_channels or is_square):
        return
    lowest, highest = array.min(), array.max()
    is_deep = highest > 255 and (array.dtype == np.uint16 or (has_channels and array.dtype.kind in "ui"))
    if lowest >= 0 and (128 <= highest <= 255 or is_deep):
        white = next((2**bits - 1 for bits in (8, 10, 12, 14, 16) if int(highest) < 2**bits), highest)
        raise DistampError(
            f"{origin} looks like {array.dtype} images with values up to {highest:g}, and only uint8 is scaled; set "
            f"data.pixel_max to the value of white, such as data.pixel_max={white}, or to 1 to keep them as they are"
        )
