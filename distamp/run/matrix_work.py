"""Finds the matrix products and convolutions of a traced step, with their arithmetic and the type that they run in."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from distamp.internals.graph_edits import BACKWARD, live_ops
from distamp.internals.graphs import functions_of

HALF_TYPES = (tf.float16, tf.bfloat16)
_MATRIX_OP = re.compile(r"(Batch)?MatMul|Einsum|Conv[23]D|DepthwiseConv|CudnnRNN(Backprop|V\d|$)")


class Work(NamedTuple):
    name: str
    flops: int
    dtype: tf.DType
    sizes: Sequence[int]  # those that Tensor Cores want in multiples of 8

    @property
    def is_forward(self) -> bool:
        return BACKWARD not in self.name


def matrix_work(graph: tf.Graph, rewritten: Sequence[tf.compat.v1.NodeDef] = ()) -> list[Work]:
    """Shapes come from the trace. So do types, unless TensorFlow has `rewritten` it into those nodes."""
    types = {node.name: tf.as_dtype(node.attr["T"].type) for node in rewritten if _MATRIX_OP.search(node.op)}
    return list(_walk(graph, types, repeats=1))


def by_layer(works: Sequence[Work]) -> dict[str, list[Work]]:
    """A gradient's op has its layer's scope, and then further parts."""
    layers: dict[str, list[Work]] = {work.name.rpartition("/")[0]: [] for work in works if work.is_forward}
    for work in works:
        scope = work.name.rpartition(BACKWARD)[2]
        while scope and scope not in layers:
            scope = scope.rpartition("/")[0]
        layers.setdefault(scope, []).append(work)
    return layers


def _walk(graph: tf.Graph, types: Mapping[str, tf.DType], repeats: int) -> Iterator[Work]:
    turns: dict[str, int] = {}  # by the tensor that limits a loop, which its gradient's loop shares
    for op in live_ops(graph):
        if _MATRIX_OP.match(op.type):
            measure = _convolution if "Conv" in op.type else _recurrence if "RNN" in op.type else _product
            multiplications, sizes = measure(op)
            yield Work(op.name, 2 * multiplications * repeats, _type_of(op, types), sizes)
        elif op.type in ("PartitionedCall", "StatefulPartitionedCall"):
            yield from _walk(_body(op), types, repeats)
        elif op.type in ("While", "StatelessWhile"):  # a recurrent layer
            lengths = (_shape(each.op.inputs[0])[0] for each in op.inputs if each.op.type == "TensorListFromTensor")
            count = turns.setdefault(op.inputs[1].name, max(lengths, default=1))
            yield from _walk(_body(op), types, repeats * count)


def _body(op: tf.Operation) -> tf.Graph:
    return next(functions_of(op))[0]


def _type_of(op: tf.Operation, types: Mapping[str, tf.DType]) -> tf.DType:
    # Fused with a bias and an activation, it goes by the name of the last of them.
    followers = [op]
    for _ in range(3 if types else 0):
        followers += [after for after in followers[-1].outputs[0].consumers()[:1] if after.outputs]
    return next((types[each.name] for each in followers if each.name in types), op.outputs[0].dtype)


def _shape(tensor: tf.Tensor) -> list[int]:
    return [size or 1 for size in tensor.shape] if tensor.shape.rank else [1, 1]


def _convolution(op: tf.Operation) -> tuple[int, list[int]]:
    kernel = _shape(op.outputs[0] if "BackpropFilter" in op.type else op.inputs[1])
    outputs = math.prod(_shape(op.inputs[2] if "Backprop" in op.type else op.outputs[0]))
    if "Depthwise" in op.type:
        return outputs * math.prod(kernel[:-2]), []
    return outputs * math.prod(kernel[:-1]), [size for size in kernel[-2:] if size > 4]  # cuDNN pads an image's own


def _recurrence(op: tf.Operation) -> tuple[int, list[int]]:
    """cuDNN's whole LSTM or GRU, whose every weight is used once for each step of each sequence."""
    passes = 2 if "Backprop" in op.type else 1
    return passes * math.prod(_shape(op.inputs[0])[:2]) * math.prod(_shape(op.inputs[3])), []


def _product(op: tf.Operation) -> tuple[int, list[int]]:
    first, output = _shape(op.inputs[0]), _shape(op.outputs[0])
    if op.type == "Einsum":
        operands, result = op.get_attr("equation").decode().split("->")
        before, _, after = operands.split(",")[0].partition("...")
        axes = dict(zip(before, first, strict=False)) | dict(zip(after[::-1], first[::-1], strict=False))
        inner = math.prod(size for label, size in axes.items() if label not in result)
    else:
        inner = first[-2 if op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x") else -1]
    return math.prod(output) * inner, [inner, output[-1]]
