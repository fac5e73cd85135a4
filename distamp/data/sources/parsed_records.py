"""TFRecords with features of the user's own, which the user's function turns into examples."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distamp.data.source import Array, as_batch
from distamp.data.sources.record_index import RecordIndex
from distamp.errors import DistampError
from distamp.structure import map_leaves

Parse = Callable[[Any], Any]
Columns = list[Array | list[Array]]  # for each leaf of an example, its values in many


class ParsedRecords:
    def __init__(self, index: RecordIndex, parse: Parse) -> None:
        self._index, self._parse = index, parse
        self.labels_checksum = index.labels_checksum

    def __len__(self) -> int:
        return len(self._index)

    def read(self, indices: Array) -> Any:
        """Arrays in the parser's structure. A leaf whose shape differs between these examples is a list of arrays."""
        structure, parse_all = self._parser
        messages = [self._index.message(index) for index in indices.tolist()]
        try:
            columns = iter(parse_all(messages))
        except Exception:
            for index, message in zip(indices.tolist(), messages, strict=True):
                self._naming(index, functools.partial(parse_all, [message]))
            raise
        return map_leaves(lambda _: next(columns), structure)

    @functools.cached_property
    def _parser(self) -> tuple[Any, Callable[[Sequence[bytes]], Columns]]:
        """The first record shows the structure, and whether the function is written in TensorFlow or in NumPy."""
        first = self._naming(0, lambda: _example(self._parse(self._index.message(0))))
        structure = map_leaves(lambda _: None, first)
        if any(type(leaf).__module__.startswith("tensorflow") for leaf in _leaves(first, structure)):
            return structure, self._naming(0, lambda: _traced(self._parse, structure))
        return structure, functools.partial(_one_by_one, self._parse, structure)

    def _naming(self, index: int, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except DistampError:
            raise
        except Exception as error:
            # TensorFlow puts the graph's whole traceback before the cause.
            lines = [line.strip() for line in str(error).splitlines() if line.strip() and "[[{{node" not in line]
            cause = f"{type(error).__name__}: {lines[-1] if lines else ''}"
            raise DistampError(f"data.parse fails on {self._index.name_of(index)}: {cause}") from error


def _example(parsed: Any) -> tuple[Any, ...]:
    if not isinstance(parsed, tuple | list) or len(parsed) not in (2, 3):
        raise ValueError(f"it should return (inputs, targets) or (inputs, targets, weights), not {parsed!r:.80}")
    return tuple(parsed)


def _leaves(tree: Any, structure: Any) -> list[Any]:
    """In the order of `structure`, since a record's features come in any order."""
    if structure is None:
        return [tree]
    keys = structure if isinstance(structure, dict) else range(len(structure))
    if len(tree) != len(structure):
        raise ValueError(f"it gives {tree!r:.80}, which has another structure than the first record's")
    return [leaf for key in keys for leaf in _leaves(tree[key], structure[key])]


def _one_by_one(parse: Parse, structure: Any, messages: Sequence[bytes]) -> Columns:
    examples = [_leaves(_example(parse(message)), structure) for message in messages]
    columns: Columns = []
    for leaves in zip(*examples, strict=True):
        arrays = [as_batch(leaf) for leaf in leaves]
        # NumPy takes an empty list for floats, which would turn the other examples' tokens into floats too.
        dtype = np.result_type(*{array.dtype for array in arrays if array.size} or {arrays[0].dtype})
        arrays = [as_batch(array.astype(dtype, copy=False)) for array in arrays]
        columns.append(np.stack(arrays) if len({array.shape for array in arrays}) == 1 else arrays)
    return columns


def _traced(parse: Parse, structure: Any) -> Callable[[Sequence[bytes]], Columns]:
    """One graph that loops over the records. It gives each leaf's values end to end, and each one's shape."""
    import tensorflow as tf

    def dense(leaf: Any) -> tf.Tensor:
        if isinstance(leaf, tf.SparseTensor):  # from a VarLenFeature
            return tf.sparse.to_dense(leaf)
        return leaf.to_tensor() if isinstance(leaf, tf.RaggedTensor) else tf.convert_to_tensor(leaf)

    def leaves_of(message: tf.Tensor) -> list[tf.Tensor]:
        return [dense(leaf) for leaf in _leaves(_example(converted(message)), structure)]

    def parse_all(messages: tf.Tensor) -> list[tf.Tensor]:
        def parse_next(number: tf.Tensor, lists: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
            parts = [part for leaf in one(messages[number]) for part in (tf.reshape(leaf, [-1]), tf.shape(leaf))]
            return number + 1, [values.write(number, part) for values, part in zip(lists, parts, strict=True)]

        count = tf.size(messages)
        types = [dtype for leaf in one.structured_outputs for dtype in (leaf.dtype, tf.int32)]
        lists = [tf.TensorArray(dtype, count, infer_shape=False, element_shape=[None]) for dtype in types]
        _, lists = tf.while_loop(lambda number, _: number < count, parse_next, (0, lists))
        return [values.concat() for values in lists]

    with tf.device("/CPU:0"):
        converted = tf.function(parse)  # AutoGraph, as under Dataset.map, for the user's code alone
        one = tf.function(leaves_of, autograph=False).get_concrete_function(tf.TensorSpec((), tf.string))
        graph = tf.function(parse_all, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.string))
    _refuse_random_draws(one.graph.as_graph_def())

    def run(messages: Sequence[bytes]) -> Columns:
        with tf.device("/CPU:0"):
            parts = [part.numpy() for part in graph(tf.constant(messages))]
        return [
            _column(as_batch(values), shapes.reshape(len(messages), len(shapes) // len(messages)))
            for values, shapes in zip(parts[::2], parts[1::2], strict=True)
        ]

    return run


def _refuse_random_draws(graph: Any) -> None:
    for node in [*graph.node, *(node for function in graph.library.function for node in function.node_def)]:
        if node.op.startswith(("Random", "Rng", "SampleDistorted", "TruncatedNormal", "Multinomial")):
            raise DistampError(
                f"data.parse draws random numbers ({node.op}), which would change the test set too and would not "
                "resume; use data.augment, or draw them in the loss"
            )


def _column(values: Array, shapes: Array) -> Array | list[Array]:
    if (shapes == shapes[0]).all():
        return values.reshape(len(shapes), *shapes[0])
    pieces = np.split(values, np.cumsum(shapes.prod(axis=1))[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
