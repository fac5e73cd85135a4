"""Turns encoded images into squares on the host. Of a plain JPEG, only the part that the crop keeps is decoded."""

import functools
import io
import re
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from distamp.cluster import native_log
from distamp.config import schema
from distamp.data import image_files
from distamp.data.augment import DRAWS
from distamp.data.sampler import uniform
from distamp.data.source import Array, EncodedImages

_ATTEMPTS = 10  # at a random crop that fits into the image
_WIDEST = 4 / 3
_HALVINGS = 4  # JPEG's decoder can shrink by 1, 2, 4 or 8, faster than it decodes in full and without aliasing
_BY_PILLOW = _HALVINGS
_LOST_PIXELS = re.compile("Corrupt JPEG data: ((premature|bad|found) .*)")  # libjpeg only warns, and fills in grey


class Decoder:
    def __init__(self, source: EncodedImages, config: schema.Augment, *, training: bool) -> None:
        self._source = source
        self._smallest_area = config.resized_crop if training else 0.0
        self._centre = _centre_of(config)

    def plan(self, contents: Array, indices: Array, seeds: Array) -> Array:
        """For each image a row of its window (top, left, height, width), and the way to decode it."""
        names = map(self._source.name_of, indices.tolist())
        shapes = [image_files.plain_jpeg_shape(io.BytesIO(c), name) for c, name in zip(contents, names, strict=True)]
        plans = self._windows(np.array([shape or (1, 1) for shape in shapes]), seeds)
        plans[[shape is None for shape in shapes], -1] = _BY_PILLOW
        return plans

    def decode(self, content: tf.Tensor, plan: tf.Tensor, by_pillow: Callable[[], tf.Tensor]) -> tf.Tensor:
        ways = [
            functools.partial(tf.io.decode_and_crop_jpeg, content, plan[:4], 3, 2**n, dct_method="INTEGER_ACCURATE")
            for n in range(_HALVINGS)
        ]
        window = tf.ensure_shape(tf.switch_case(plan[4], [*ways, by_pillow]), (None, None, 3))
        return _squares(window[None], self._source.size)[0]

    def decode_one(self, index: int) -> Array:
        """Outside a pipeline, for evaluation's crop."""
        content, seeds = self._source.example(index)[0], np.zeros(1, np.uint64)
        (plan,) = self.plan(np.array([content], object), np.array([index]), seeds)
        try:
            with tf.device("/CPU:0"), native_log.captured() as log:
                square = self.decode(content, tf.constant(plan), lambda: self.window_by_pillow(content, index, seeds))
        except tf.errors.InvalidArgumentError:
            raise image_files.unreadable(self._source.name_of(index), "its JPEG data is damaged") from None
        if fault := _LOST_PIXELS.search(log.getvalue()):
            raise image_files.unreadable(self._source.name_of(index), f"its JPEG data is damaged ({fault[1]})")
        return np.asarray(square)

    def window_by_pillow(self, content: bytes, index: int, seed: Array) -> Array:
        image = image_files.decode(io.BytesIO(content), self._source.name_of(index))
        ((top, left, height, width, halvings),) = self._windows(np.array([image.size[::-1]]), seed.reshape(1)).tolist()
        return np.asarray(image.reduce(2**halvings).crop((left, top, left + width, top + height)))

    def require_decodable(self, indices: Array) -> None:
        """Finds the file behind an error of TensorFlow's decoder, which names none."""
        for index in indices.tolist():
            content, name = self._source.example(index)[0], self._source.name_of(index)
            try:
                if image_files.plain_jpeg_shape(io.BytesIO(content), name):
                    tf.io.decode_jpeg(content, 3)
            except tf.errors.InvalidArgumentError:
                raise image_files.unreadable(name, "its JPEG data is damaged") from None

    def _windows(self, shapes: Array, seeds: Array) -> Array:
        """In the pixels of the shrunk image, followed by how often that is halved."""
        sides = np.maximum(np.round(shapes.min(axis=1, keepdims=True) * self._centre), 1).repeat(2, axis=1)
        corners = (shapes - sides) // 2
        if self._smallest_area:
            sides, corners = _random_windows(shapes, seeds, self._smallest_area)
        halvings = np.log2(sides.min(axis=1, keepdims=True) / self._source.size).clip(0, _HALVINGS - 1) // 1
        return np.hstack([corners // 2**halvings, sides // 2**halvings, halvings]).astype(np.int32)


def cropped_as_for_evaluation(images: tf.Tensor, size: int, config: schema.Augment, *, always: bool) -> tf.Tensor:
    """The Decoder's window, shrinking and resizing, for a batch that is decoded already, in ops that ONNX has too.

    Images of the final size count as cropped already, unless `always`.
    """
    shape, channels = tf.shape(images)[1:3], images.shape[-1]
    shorter = tf.reduce_min(shape)
    side = tf.maximum(tf.cast(tf.round(tf.cast(shorter, tf.float64) * _centre_of(config)), tf.int32), 1)
    if not always:
        side = tf.where(tf.reduce_all(tf.equal(shape, size)), size, side)
    factor = tf.reduce_max([tf.where(side >= size * 2**n, 2**n, 1) for n in range(_HALVINGS)])
    corner, count = (shape - side) // 2 // factor * factor, side // factor
    window = images[:, corner[0] : corner[0] + count * factor, corner[1] : corner[1] + count * factor]
    blocks = tf.reshape(tf.cast(window, tf.float32), [-1, count, factor, count, factor, channels])
    return tf.ensure_shape(_squares(tf.floor(tf.reduce_mean(blocks, [2, 4]) + 0.5), size), (None, size, size, channels))


def _centre_of(config: schema.Augment) -> float:
    return config.center_crop or (0.875 if config.resized_crop else 1.0)


def _squares(windows: tf.Tensor, size: int) -> tf.Tensor:
    return tf.cast(
        tf.raw_ops.ResizeBilinear(images=windows, size=[size, size], half_pixel_centers=True) + 0.5, tf.uint8
    )


def _random_windows(shapes: Array, seeds: Array, smallest_area: float) -> tuple[Array, Array]:
    """Szegedy et al. 2015: a uniform share of the area, at a log-uniform aspect from 3:4 to 4:3."""
    areas, aspects, places = np.split(uniform(seeds, 2 * _ATTEMPTS + 2, first=DRAWS), [_ATTEMPTS, 2 * _ATTEMPTS], 1)
    lengths = np.sqrt(shapes.prod(axis=1, keepdims=True) * (smallest_area + (1 - smallest_area) * areas))
    stretches = _WIDEST ** (aspects - 0.5)
    attempts = np.stack([lengths / stretches, lengths * stretches], axis=-1)
    largest = np.minimum(shapes, shapes[:, ::-1] * _WIDEST)  # the last resort, which always fits
    attempts = np.maximum(np.round(np.concatenate([attempts, largest[:, np.newaxis]], axis=1)), 1)
    sides = attempts[np.arange(len(shapes)), (attempts <= shapes[:, np.newaxis]).all(axis=-1).argmax(axis=1)]
    return sides, np.floor(places * (shapes - sides + 1))
