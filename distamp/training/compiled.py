"""A function that is called at every step."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


class Compiled:
    """A tf.function that goes straight to its last trace while the shapes stay the same.

    Looking the trace up takes longer than a small model's whole step, and a GPU idles meanwhile.
    """

    def __init__(self, function: Callable[..., Any], *, xla: bool) -> None:
        self.function = tf.function(function, jit_compile=xla, autograph=False, reduce_retracing=True)
        self._signature: list[Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        parts = tf.nest.flatten(arguments)
        if not all(isinstance(part, tf.Tensor) for part in parts):
            return self.function(*arguments)
        signature = [(part.dtype, *part.shape.as_list()) for part in parts]
        if signature != self._signature:
            self.trace, self._signature = self.function.get_concrete_function(*arguments), signature
        return self.trace(*arguments)
