"""A function that is called at every step."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

MOST_EXACT_TRACES = 8  # beyond these, one trace serves all sizes of the axes that vary


class TraceAgain(Exception):
    """Raised by a function whose trace has made variables that it should have known from its start."""

    ag_pass_through = True


class Compiled:
    """A tf.function that goes straight to its trace for the shapes that it is given.

    TensorFlow's own look-up takes longer than a small model's whole step, and a GPU idles meanwhile. The first call
    with new shapes, which may compile for minutes, runs inside `first_time()`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        xla: bool,
        rewrite: Callable[[Any], Any] | None = None,
        first_time: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._exact = functools.partial(tf.function, function, jit_compile=xla, autograph=False)
        self._relaxed = self._exact(reduce_retracing=True)
        self._rewrite = functools.cache(rewrite) if rewrite else None  # once for a trace that serves many shapes
        self._first_time = first_time
        self._traces: dict[tuple[Any, ...], Any] = {}
        self._have_run: set[tuple[Any, ...]] = set()

    def __call__(self, *arguments: Any) -> Any:
        tensors: list[tf.Tensor] = []
        signature = _signature(arguments, tensors)
        if signature in self._have_run:
            trace = self._traces[signature]
            captured = trace.captured_inputs
            is_plain = len(tensors) + len(captured) == len(trace.inputs)  # a ragged tensor has parts of its own
            return trace._call_flat(tensors, captured) if is_plain else trace(*arguments)
        with self._first_time():
            result = self.trace(*arguments)(*arguments)
        self._have_run.add(signature)
        return result

    def trace(self, *arguments: Any) -> Any:
        signature = _signature(arguments, [])
        if signature not in self._traces:
            function = self._exact() if len(self._traces) < MOST_EXACT_TRACES else self._relaxed
            with self._first_time():
                try:
                    trace = function.get_concrete_function(*arguments)
                except TraceAgain:
                    trace = self._exact().get_concrete_function(*arguments)
                self._traces[signature] = self._rewrite(trace) if self._rewrite else trace
        return self._traces[signature]


def _signature(value: Any, tensors: list[tf.Tensor]) -> Any:
    """What tells traces apart. It also lists the tensors, in the order in which a trace takes them."""
    if isinstance(value, tf.Tensor):
        tensors.append(value)
        return value.dtype, value._shape_tuple()
    if isinstance(value, dict):
        return tuple((key, _signature(value[key], tensors)) for key in sorted(value))
    if isinstance(value, tuple | list):
        return type(value), *(_signature(part, tensors) for part in value)
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return tf.type_spec_from_value(value)
    return value
