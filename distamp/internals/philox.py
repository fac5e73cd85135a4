"""TensorFlow's uniform bf16 numbers, bit for bit, in ops that XLA turns into vector instructions.

A dropout mask takes a third of the time that way. The generator is Philox 4x32-10 (Salmon et al. 2011).
"""

import functools
import math
from typing import Any

import tensorflow as tf
from tensorflow import bitwise

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_PHILOX = (1, 3)  # by name, and as what "auto" stands for on the CPU
_FEWEST = 2**15


def faster_uniform(op: tf.Operation) -> tf.Tensor | None:
    """For a StatelessRandomUniformV2."""
    (_, key, counter, algorithm), output = op.inputs, op.outputs[0]
    count = output.shape.num_elements()
    if output.dtype != tf.bfloat16 or count < _FEWEST or tf.get_static_value(algorithm) not in _PHILOX:
        return None
    return _generator(count)(key, counter)


@functools.cache
def _generator(count: int) -> Any:
    @tf.function(jit_compile=True, autograph=False)
    def uniform(key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
        keys = _halves(key[0])
        words = [*_halves(counter[0] + tf.cast(tf.range(math.ceil(count / 4)), tf.uint64)), *_halves(counter[1])]
        for _ in range(10):
            (low_0, high_0), (low_2, high_2) = (
                _halves(tf.cast(word, tf.uint64) * factor)
                for word, factor in zip(words[::2], _MULTIPLIERS, strict=True)
            )
            words = [high_2 ^ words[1] ^ keys[0], low_2, high_0 ^ words[3] ^ keys[1], low_0]
            keys = [each + step for each, step in zip(keys, _KEY_STEPS, strict=True)]
        # Each number takes 7 bits of a word. Packed into one tensor, all four come from one loop.
        packed = sum(bitwise.left_shift(word & 127, 8 * place) for place, word in enumerate(words))
        sevens = tf.reshape(tf.bitcast(packed, tf.uint8), [-1])[:count]
        return tf.cast(tf.cast(sevens, tf.float32) / 128, tf.bfloat16)

    return uniform


def _halves(wide: tf.Tensor) -> list[tf.Tensor]:
    return [tf.cast(wide, tf.uint32), tf.cast(bitwise.right_shift(wide, 32), tf.uint32)]
