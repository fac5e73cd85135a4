"""The factor that lifts small gradients into fp16's range."""

import keras
import tensorflow as tf

INITIAL = 2.0**15
FLOOR = 1.0  # what overflows even here is no fault of the scale
CEILING = 2.0**24
GROWTH_INTERVAL = 2000


class LossScale:
    """Halves at each overflow and doubles after GROWTH_INTERVAL clean updates, within its bounds.

    A static scale is one whose floor and ceiling meet, and no scaling is a static scale of 1.
    """

    def __init__(self) -> None:
        self.floor = self.ceiling = 1.0
        self.value = keras.Variable(1.0, dtype="float32", trainable=False, name="loss_scale")
        self.clean_updates = counter("clean_updates")
        # Overflows in a row that a lower scale could not answer.
        self.futile_skips = counter("futile_skips")

    @property
    def variables(self) -> list[keras.Variable]:
        return [self.value, self.clean_updates, self.futile_skips]

    def start(self, setting: str | float | None) -> None:
        if setting == "dynamic":
            self.floor, self.ceiling = FLOOR, CEILING
        else:
            self.floor = self.ceiling = float(setting or 1.0)
        self.value.assign(INITIAL if setting == "dynamic" else self.floor)

    def update(self, finite: tf.Tensor) -> None:
        scale, clean, futile = (variable.value.read_value() for variable in self.variables)
        zero = tf.zeros_like(clean)
        grow = clean + 1 >= GROWTH_INTERVAL
        proposed = tf.where(finite, tf.where(grow, scale * 2, scale), scale / 2)
        self.value.assign(tf.clip_by_value(proposed, self.floor, self.ceiling))
        self.clean_updates.assign(tf.where(finite & ~grow, clean + 1, zero))
        self.futile_skips.assign(tf.where(~finite & (scale <= self.floor), futile + 1, zero))


def counter(name: str) -> keras.Variable:
    # TensorFlow keeps int32 variables on the host, and a GPU would wait for them.
    return keras.Variable(0, dtype="int64", trainable=False, name=name)
