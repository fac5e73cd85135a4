"""Reads and changes a traced graph op by op."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

BACKWARD = "gradient_tape/"  # in the name of each op of a backward pass
VIEWS = {"Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims"}  # which move no data
_SHAPES = ("Shape", "ShapeN")
# XLA fuses these into the kernels that use them. To hand their results on would store what one program never does.
_CHEAP = {
    *VIEWS,
    *("Cast", "BroadcastTo", "StridedSlice"),
    *("AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Neg", "Square", "SquaredDifference", "Pow", "Sqrt", "Rsqrt"),
    *("Relu", "Relu6", "Tanh", "Sigmoid", "Erf", "Erfc", "Exp", "Maximum", "Minimum", "SelectV2"),
}
_SMALL_BYTES = 2**16


def before(op: tf.Operation) -> Iterator[tf.Operation]:
    yield from (tensor.op for tensor in op.inputs)
    yield from op.control_inputs


def in_order(last: Iterable[tf.Operation]) -> list[tf.Operation]:
    """These ops and all that they need, in the order of the trace. One that an edit added comes just before its use."""
    found = set(pending := list(last))
    while pending:
        new = set(before(pending.pop())) - found
        found |= new
        pending += new
    ordered: dict[tf.Operation, None] = {}
    for first in sorted(found, key=lambda op: op._id):
        pending = [first]
        while pending:
            if missing := [each for each in before(pending[-1]) if each not in ordered]:
                pending += missing
            else:
                ordered[pending.pop()] = None
    return list(ordered)


def live_ops(graph: tf.Graph) -> list[tf.Operation]:
    """Of a finished trace. TensorFlow drops the others."""
    return in_order([*(tensor.op for tensor in graph.outputs), *graph.control_outputs])


def copy(op: tf.Operation, inputs: Sequence[tf.Tensor], types: Mapping[tf.DType, tf.DType] = {}) -> tf.Operation:
    """The same op in the current graph, on other inputs, and with `types` in the place of its own."""
    graph, attributes = tf.compat.v1.get_default_graph(), {}
    for key, value in op.node_def.attr.items():
        for function in (value.func, *value.list.func):
            if function.name:
                graph._add_function_recursive(op.graph._get_function(function.name))
        is_changed = value.type and tf.as_dtype(value.type) in types
        if key != "_class":
            attributes[key] = (
                tf.compat.v1.AttrValue(type=types[tf.as_dtype(value.type)].as_datatype_enum) if is_changed else value
            )
    dtypes = [types.get(output.dtype, output.dtype) for output in op.outputs]
    inputs = [graph.capture(tensor) for tensor in inputs]
    same = graph._create_op_internal(op.type, inputs, dtypes, name=op.name, attrs=attributes)
    for original, output in zip(op.outputs, same.outputs, strict=True):
        output.set_shape(original.shape)
    return same


def replace(old: tf.Tensor, new: tf.Tensor, users: Iterable[tf.Operation] | None = None) -> None:
    """Makes all ops that use the old tensor, or these, use the new one."""
    for op in old.consumers() if users is None else users:
        for index, tensor in enumerate(list(op.inputs)):
            if tensor is old:
                op._update_input(index, new)


def worth_repeating(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """The ops whose results a later program works out again, from tensors that take hardly more memory."""
    written = {t.op for op in ops if op.type != "ReadVariableOp" for t in op.inputs if t.dtype == tf.resource}
    sources: dict[tf.Operation, dict[str, float]] = {}  # the bytes of each tensor that it would be worked out from
    for op in ops:
        needed: dict[str, float] = {}
        for tensor in values_used_by(op):
            needed |= sources.get(tensor.op, {tensor.name: bytes_of(tensor)})
        if op.type == "ReadVariableOp":
            if op.inputs[0].op not in written:
                sources[op] = {op.name: bytes_of(op.outputs[0])}
        elif not needed and not op.op_def.is_stateful and op.type != "Placeholder":
            sources[op] = {}  # XLA must see shapes and axes as constants
        elif op.type in _CHEAP and sum(needed.values()) <= 1.5 * bytes_of(op.outputs[0]) + _SMALL_BYTES:
            sources[op] = needed
    return set(sources)


def bytes_of(tensor: tf.Tensor) -> Any:
    """Infinite for one that cannot pass from one program to another."""
    is_plain = tensor.dtype not in (tf.variant, tf.resource, tf.string) and tensor.shape.is_fully_defined()
    return tensor.shape.num_elements() * tensor.dtype.size if is_plain else math.inf


def is_known_shape(op: tf.Operation) -> bool:
    return op.type in _SHAPES and all(tensor.shape.is_fully_defined() for tensor in op.inputs)


def values_used_by(op: tf.Operation) -> Sequence[tf.Tensor]:
    return () if is_known_shape(op) else op.inputs
