"""What happens to a batch on the device, inside the step. Its randomness comes with the batch."""

import tensorflow as tf

from distamp.config import schema

DRAWS = 3  # the crop's row and column, and the flip


def augment(images: tf.Tensor, draws: tf.Tensor, config: schema.Augment) -> tf.Tensor:
    """Pads, crops and flips the whole batch, in one gather of rows and one of columns."""
    if not (config.crop or config.flip):
        return images
    _, height, width, _ = images.shape
    shifts = tf.cast(draws[:, :2] * (2 * config.crop + 1), tf.int64)
    if config.crop:
        images = tf.pad(images, [(0, 0), (config.crop,) * 2, (config.crop,) * 2, (0, 0)])
        images = tf.gather(images, shifts[:, :1] + tf.range(height, dtype=tf.int64), axis=1, batch_dims=1)
    columns = tf.range(width, dtype=tf.int64)
    if config.flip:
        columns = tf.where(draws[:, 2:] < 0.5, width - 1 - columns, columns)
    return tf.gather(images, shifts[:, 1:] + columns, axis=2, batch_dims=1)


def to_model_input(inputs: tf.Tensor) -> tf.Tensor:
    """Images stay uint8 until here, which makes their copy to the device a quarter of the size."""
    return tf.cast(inputs, tf.float32) * (1 / 255) if inputs.dtype == tf.uint8 else inputs
