"""What happens to a batch on the device, inside the step. Its randomness comes with the batch."""

import numpy as np
import tensorflow as tf

from distamp.config import schema

# The columns of an example's draws. A run's results depend on them, so new ones go at the end.
_CROP, _FLIP, _CUTOUT, _SHARE, _KIND, _PATCH = slice(0, 2), slice(2, 3), slice(3, 5), 5, 6, slice(7, 9)
DRAWS = 9
_QUANTILES = 4096


def crop_and_flip(images: tf.Tensor, draws: tf.Tensor, config: schema.Augment) -> tf.Tensor:
    """Pads, crops and flips the whole batch."""
    return _crop_and_flip(images, draws, config.crop, config.flip) if config.crop or config.flip else images


# Even where the step has no XLA: a GPU has no other gather for uint8, and a CPU's own runs at a fifth of the speed.
@tf.function(jit_compile=True, autograph=False)
def _crop_and_flip(images: tf.Tensor, draws: tf.Tensor, padding: int, flip: bool) -> tf.Tensor:
    is_flipped = draws[:, _FLIP] < 0.5
    if not padding:
        return tf.where(is_flipped[..., None, None], tf.reverse(images, [2]), images)
    shifts = tf.cast(draws[:, _CROP] * (2 * padding + 1), tf.int64)
    rows, columns = (tf.range(size, dtype=tf.int64) for size in images.shape[1:3])
    columns = tf.where(is_flipped, columns[::-1], columns) if flip else columns
    images = tf.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    images = tf.gather(images, shifts[:, :1] + rows, axis=1, batch_dims=1)
    return tf.gather(images, shifts[:, 1:] + columns, axis=2, batch_dims=1)


def to_model_input(inputs: tf.Tensor, normalize: schema.Normalize | None = None) -> tf.Tensor:
    """Images stay uint8 until here, which makes their copy to the device a quarter of the size."""
    scale = 1 / 255 if inputs.dtype == tf.uint8 else 1
    if normalize:
        mean, std = np.array(normalize.mean, np.float32), np.array(normalize.std, np.float32)
        return tf.cast(inputs, tf.float32) * (scale / std) - mean / std
    return inputs if scale == 1 else tf.cast(inputs, tf.float32) * scale


def cut_out(images: tf.Tensor, draws: tf.Tensor, side: int) -> tf.Tensor:
    """Zeroes a square, which may reach over the edge (DeVries and Taylor 2017)."""
    return (
        images * (1 - _boxes(images, draws[:, _CUTOUT], tf.fill([images.shape[0], 2], float(side)))) if side else images
    )


def partners(values: tf.Tensor) -> tf.Tensor:
    """Neighbours in the stream pair up, so the pairs are the same at any even batch.per_rank."""
    return tf.gather(values, np.minimum(np.arange(values.shape[0]) ^ 1, values.shape[0] - 1))


def mix(inputs: tf.Tensor, draws: tf.Tensor, config: schema.Augment) -> tuple[tf.Tensor, tf.Tensor]:
    """Blends in the partner (mixup) or pastes in a patch of it (cutmix). Also returns the partner's share of each."""
    axes = list(range(1, inputs.shape.rank))
    weights = []
    if config.mixup:
        weights.append(tf.reshape(_beta(config.mixup, draws[:, _SHARE]), [-1] + [1] * len(axes)))
    if config.cutmix:
        sides = tf.sqrt(_beta(config.cutmix, draws[:, _SHARE]))[:, None] * np.float32(inputs.shape[1:3])
        weights.append(_boxes(inputs, draws[:, _PATCH], tf.round(sides)))
    weight = weights[0] if len(weights) == 1 else tf.where(draws[:, _KIND, None, None, None] < 0.5, *weights)
    return inputs + weight * (partners(inputs) - inputs), tf.reduce_mean(weight, axes)


def _beta(alpha: float, draws: tf.Tensor) -> tf.Tensor:
    """Beta(alpha, alpha) through a table of its quantiles, which is the same with and without XLA."""
    sample = np.sort(np.random.RandomState(0).beta(alpha, alpha, 16 * _QUANTILES))
    return tf.gather(np.float32(sample[8::16]), tf.cast(draws * _QUANTILES, tf.int64))


def _boxes(images: tf.Tensor, centres: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
    """A mask for each image, with ones in its box."""
    first = tf.floor(centres * np.float32(images.shape[1:3])) - tf.floor(sides / 2)
    offsets = (tf.range(images.shape[1 + axis], dtype=tf.float32) - first[:, axis, None] for axis in (0, 1))
    rows, columns = ((offset >= 0) & (offset < sides[:, axis, None]) for axis, offset in enumerate(offsets))
    return tf.cast(rows[:, :, None, None] & columns[:, None, :, None], tf.float32)
