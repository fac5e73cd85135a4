"""Makes the random draws of Keras and TensorFlow follow from a position in training, and from nothing else.

Left alone, ranks that were seeded alike draw the same numbers, and a resumed run draws new ones.
"""

import collections
import functools
import threading
import zlib
from collections.abc import Callable, Hashable
from typing import Any, Self

import keras
import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_image_ops, gen_random_ops
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph

from distamp.internals.graphs import current_graph

_LARGEST = 2**31 - 1  # XLA takes only 32-bit seeds


class _Active(threading.local):
    stream: Stream | None = None


class _Process:
    salt = 0  # for draws outside any stream


_active = _Active()


def set_rank_of_draws(rank: int) -> None:
    """From here on, draws outside a stream differ between ranks too. Rank 0 keeps the stock ones."""
    _Process.salt = _hash(rank) if rank else 0


def global_seed() -> int:
    """What `keras.utils.set_random_seed` was given, or 0."""
    return int(context.global_seed() or 0)


class Stream:
    """Inside it, a draw follows from `key`, `position()` and the number of draws before it. It needs no state."""

    def __init__(self, key: object, position: Callable[[], tf.Tensor | int]) -> None:
        self._key, self._position = key, position
        self._graph = current_graph()
        self._draws: collections.Counter[Hashable] = collections.Counter()

    def __enter__(self) -> Self:
        self._outer, _active.stream = _active.stream, self
        return self

    def __exit__(self, *_: object) -> None:
        _active.stream = self._outer

    def seed(self, source: Hashable = None, own_seed: int | None = None) -> tf.Tensor:
        """Two sources that the user has seeded alike draw alike, which is how people flip an image with its mask."""
        # A user's own tf.function is traced only at its first call, so its draws must not move the count outside it.
        function = current_graph()
        while function is not None and function is not self._graph and function.is_control_flow_graph:
            function = _outer(function)
        self._draws[function, source] += 1
        salt = _hash((self._key, own_seed, self._draws[function, source]))
        return (self._base(current_graph()) + tf.constant([salt, 0], tf.int64)) % _LARGEST

    def _base(self, graph: tf.Graph | None) -> tf.Tensor:
        if graph is self._graph or graph is None:
            return tf.stack([tf.constant(0, tf.int64), tf.cast(self._position(), tf.int64)])
        if isinstance(graph, WhileBodyFuncGraph):  # its first op is the input that counts the loop's turns
            turn = tf.cast(graph.get_operations()[0].outputs[0], tf.int64)
            return (self._base(_outer(graph)) * [48271, 1] + turn * [1, 0]) % _LARGEST
        if graph.is_control_flow_graph:
            return self._base(_outer(graph))
        # The trace of a user's own tf.function outlives this stream, so each call of it brings a new seed.
        captures = graph.function_captures
        if _fresh_seed not in captures.by_ref_internal:
            with graph.as_default(), tf.control_dependencies(None):
                placeholder = tf.compat.v1.placeholder(tf.int64, [2])
            captures.add_or_replace(_fresh_seed, _fresh_seed, placeholder, tf.TensorSpec([2], tf.int64), is_by_ref=True)
        return captures.by_ref_internal[_fresh_seed]


def _outer(graph: tf.Graph) -> tf.Graph | None:
    return graph.outer_graph if graph.outer_graph.building_function else None


def _fresh_seed() -> tf.Tensor:
    return _active.stream.seed() if _active.stream else tf.random.uniform([2], 0, _LARGEST, tf.int64)


def _hash(value: object) -> int:
    return zlib.crc32(repr(value).encode()) % _LARGEST


def _patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the stock function as its first argument."""
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *a, **k: replacement(stock, *a, **k)))


def _keras_seed(stock: Callable[..., tf.Tensor], generator: Any, ordered: bool = True) -> tf.Tensor:
    if _active.stream:
        own_seed = generator._initial_seed
        return _active.stream.seed(None if own_seed is None else id(generator), own_seed)
    seed = stock(generator, ordered)
    return seed + tf.constant([_Process.salt, 0], seed.dtype) if _Process.salt else seed


def _generator_state(stock: Callable[..., tf.Tensor], generator: tf.random.Generator, delta: Any) -> tf.Tensor:
    """Philox's counter takes two words, and its key the third."""
    if _active.stream:
        return tf.concat([tf.zeros(1, tf.int64), _active.stream.seed()], axis=0)
    return stock(generator, delta) + tf.constant([0, _Process.salt, 0], tf.int64)


def _drawing(stateless: Callable[..., Any], *, is_salted: bool = True) -> Callable[..., Any]:
    def draw(stock: Callable[..., Any], *arguments: Any, seed: Any = None, seed2: Any = None, **options: Any) -> Any:
        if not _active.stream:
            if is_salted and seed2 is not None:
                seed = (seed + _Process.salt) % _LARGEST
            return stock(*arguments, seed=seed, seed2=seed2, **options)
        own_seed = seed2.own if isinstance(seed2, _OpSeed) else None
        # In a graph, two ops with one seed give the same numbers. Outside one, each call gives the next.
        source = None if own_seed is None else ("op", own_seed) if tf.executing_eagerly() else object()
        options.pop("name", None)
        return stateless(tf.cast(_active.stream.seed(source, own_seed), tf.int32), *arguments, **options)

    return draw


class _OpSeed(int):
    """The seed that TensorFlow has made for an op, with the one that the user gave."""

    own: int | None


def _op_seeds(stock: Callable[..., Any], own_seed: int | None) -> Any:
    if _active.stream and own_seed is None and not tf.executing_eagerly():
        return None, None  # or tf.data would warn of a global seed that nothing uses
    seed, seed2 = stock(own_seed)
    if _active.stream and isinstance(own_seed, int):
        seed2 = _OpSeed(seed2)
        seed2.own = own_seed
    return seed, seed2


def _outside_any_stream(stock: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """A tf.data function is called for many elements with what it has captured once, so it keeps stock draws."""
    outer, _active.stream = _active.stream, None
    try:
        stock(*arguments, **options)
    finally:
        _active.stream = outer


def _for_each(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameter)], axis=0)


_random = tf.random
_STATELESS: dict[str, Callable[..., Any]] = {
    "random_uniform": lambda seed, shape, dtype: _random.stateless_uniform(shape, seed, dtype=dtype),
    "random_uniform_int": lambda seed, shape, low, high: _random.stateless_uniform(shape, seed, low, high, low.dtype),
    "random_standard_normal": lambda seed, shape, dtype: _random.stateless_normal(shape, seed, dtype=dtype),
    "truncated_normal": lambda seed, shape, dtype: _random.stateless_truncated_normal(shape, seed, dtype=dtype),
    "multinomial": lambda seed, logits, n, output_dtype: _random.stateless_categorical(logits, n, seed, output_dtype),
    "random_gamma": lambda seed, shape, alpha: _random.stateless_gamma(
        _for_each(shape, alpha), seed, alpha, dtype=alpha.dtype
    ),
    "random_poisson_v2": lambda seed, shape, rate, dtype: _random.stateless_poisson(
        _for_each(shape, rate), seed, rate, dtype
    ),
}


def _shuffled(seed: tf.Tensor, values: Any) -> tf.Tensor:
    return tf.gather(values, tf.argsort(_random.stateless_uniform(tf.shape(values)[:1], seed)))


def _box(seed: tf.Tensor, size: Any, boxes: Any, **options: Any) -> Any:
    return tf.image.stateless_sample_distorted_bounding_box(size, boxes, seed, **options)


for _name, _stateless in _STATELESS.items():
    _patch(gen_random_ops, _name, _drawing(_stateless))
# Ranks that shuffle alike and then each take a part depend on staying alike.
_patch(gen_random_ops, "random_shuffle", _drawing(_shuffled, is_salted=False))
_patch(gen_image_ops, "sample_distorted_bounding_box_v2", _drawing(_box))
_patch(random_seed, "get_seed", _op_seeds)
_patch(keras.random.SeedGenerator, "next", _keras_seed)
_patch(tf.random.Generator, "skip", _generator_state)
_patch(StructuredFunctionWrapper, "__init__", _outside_any_stream)
