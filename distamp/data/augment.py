"""What happens to a batch on the device, inside the step. Its randomness comes with the batch."""

from typing import Any

import numpy as np
import tensorflow as tf

from distamp.batch import Batch, current
from distamp.config import schema
from distamp.structure import leaves, like, map_leaves

# The columns of an example's draws. A run's results depend on them, so new ones go at the end.
_CROP, _FLIP, _CUTOUT, _SHARE, _KIND, _PATCH = slice(0, 2), slice(2, 3), slice(3, 5), 5, 6, slice(7, 9)
DRAWS = 9
_QUANTILES = 4096


def augment(batch: Batch, config: schema.Augment) -> Batch:
    """Scales the inputs for the model, and changes them at random. Labels and weights of pixels move with the image."""
    inputs, targets, weights, draws = batch.inputs, batch.targets, batch.weights, batch.draws
    is_lone = tf.is_tensor(inputs)
    sizes = [image.shape[1:3] for image in leaves(inputs) if image.shape.rank == 4]

    def on_images(change: Any, images: Any) -> Any:
        return map_leaves(lambda each: change(each) if is_lone or each.shape.rank == 4 else each, images)

    def is_by_pixel(tensor: tf.Tensor | None) -> bool:
        return tensor is not None and tensor.shape.rank >= 3 and tensor.shape[1:3] in sizes

    def on_pixels(change: Any, tensors: Any) -> Any:
        return map_leaves(lambda each: _with_channels(change, each) if is_by_pixel(each) else each, tensors)

    def weights_by_pixel(target: tf.Tensor, weight: tf.Tensor | None) -> tf.Tensor | None:
        if not is_by_pixel(target) or is_by_pixel(weight):
            return weight
        return tf.ones(target.shape[:3]) * (
            1.0 if weight is None else tf.reshape(tf.cast(weight, tf.float32), [-1, 1, 1])
        )

    # What a crop takes in from beyond the edge has no label, and a pasted patch brings the weight of its own example.
    if any(map(is_by_pixel, leaves(targets))) and (config.crop or (config.cutmix and weights is not None)):
        weights = map_leaves(weights_by_pixel, targets, like(targets, weights))

    def move(images: tf.Tensor) -> tf.Tensor:
        return crop_and_flip(images, draws, config)

    inputs = to_model_input(on_images(move, inputs), config.normalize)
    targets, weights = on_pixels(move, (targets, weights))
    inputs, share = on_images(lambda images: cut_out(images, draws, config.cutout), inputs), None
    if config.mixup or config.cutmix:
        blend, patch = _mixing(next(x for x in leaves(inputs) if is_lone or x.shape.rank == 4), draws, config)
        inputs = on_images(lambda x: x + (blend + patch) * (partners(x) - x), inputs)
        if config.cutmix:
            targets, weights = on_pixels(lambda x: tf.where(patch > 0, partners(x), x), (targets, weights))

        def share_of(target: tf.Tensor) -> tf.Tensor | None:
            if is_by_pixel(target) and not config.mixup:
                return None
            amount = blend if is_by_pixel(target) else blend + patch
            return tf.reduce_mean(amount, list(range(1, amount.shape.rank)))

        share = map_leaves(share_of, targets)
    augmented = Batch(inputs, targets, weights, batch.indices, draws, share)
    if current.batch is not None:
        current.batch = augmented
    return augmented


def _with_channels(change: Any, pixels: tf.Tensor) -> tf.Tensor:
    return tf.reshape(change(tf.reshape(pixels, [*pixels.shape[:3], -1])), pixels.shape)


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


def to_model_input(inputs: Any, normalize: schema.Normalize | None = None) -> Any:
    """Images stay uint8 until here, which makes their copy to the device a quarter of the size.

    Of several inputs, only the images are scaled.
    """

    def scaled(values: tf.Tensor) -> tf.Tensor:
        if not (tf.is_tensor(inputs) or values.shape.rank == 4):
            return values
        scale = 1 / 255 if values.dtype == tf.uint8 else 1
        if normalize:
            mean, std = np.array(normalize.mean, np.float32), np.array(normalize.std, np.float32)
            return tf.cast(values, tf.float32) * (scale / std) - mean / std
        return values if scale == 1 else tf.cast(values, tf.float32) * scale

    return map_leaves(scaled, inputs)


def cut_out(images: tf.Tensor, draws: tf.Tensor, side: int) -> tf.Tensor:
    """Zeroes a square, which may reach over the edge (DeVries and Taylor 2017)."""
    return (
        images * (1 - _boxes(images, draws[:, _CUTOUT], tf.fill([images.shape[0], 2], float(side)))) if side else images
    )


def partners(values: tf.Tensor) -> tf.Tensor:
    """Neighbours in the stream pair up, so the pairs are the same at any even batch.per_rank."""
    return tf.gather(values, np.minimum(np.arange(values.shape[0]) ^ 1, values.shape[0] - 1))


def _mixing(inputs: tf.Tensor, draws: tf.Tensor, config: schema.Augment) -> tuple[Any, Any]:
    """How much of its partner an example gets by blending (mixup), and at each pixel by a patch (cutmix)."""
    blend = patch = 0.0
    if config.mixup:
        blend = tf.reshape(_beta(config.mixup, draws[:, _SHARE]), [-1] + [1] * (inputs.shape.rank - 1))
    if config.cutmix:
        sides = tf.sqrt(_beta(config.cutmix, draws[:, _SHARE]))[:, None] * np.float32(inputs.shape[1:3])
        patch = _boxes(inputs, draws[:, _PATCH], tf.round(sides))
    if config.mixup and config.cutmix:
        is_blended = tf.cast(draws[:, _KIND, None, None, None] < 0.5, tf.float32)
        return blend * is_blended, patch * (1 - is_blended)
    return blend, patch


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
