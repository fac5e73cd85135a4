"""Spells single ops of a graph, mostly its products, in the way that runs fastest on the CPU."""

import math
import re

import tensorflow as tf

from distamp.internals import graph_edits as edits
from distamp.internals.philox import faster_uniform


def lower(op: tf.Operation) -> bool:
    """Replaces the op in the current graph, if there is a faster way. Returns whether it did."""
    rule = _RULES.get(op.type)
    floats = [tensor for tensor in [*op.inputs, *op.outputs] if not tensor.dtype.is_integer]
    if not rule or op.control_inputs or not all(_is_plain(tensor) for tensor in floats):
        return False
    with op.graph.name_scope(f"{op.name.rpartition('/')[0]}/".lstrip("/")):  # by which reports know the layer
        result = rule(op)
        if result is not None:
            edits.replace(op.outputs[0], _shaped(result, op.outputs[0].shape))
    return result is not None


def _is_plain(tensor: tf.Tensor) -> bool:
    return tensor.dtype in (tf.float32, tf.bfloat16) and bool(tensor.shape.num_elements())


def _shaped(tensor: tf.Tensor, shape: tf.TensorShape | list[int]) -> tf.Tensor:
    return tensor if tensor.shape == shape else tf.reshape(tensor, shape)


def _rows(tensor: tf.Tensor) -> tf.Tensor:
    return _shaped(tensor, [math.prod(tensor.shape[:-1]), tensor.shape[-1]])


def _product(first: tf.Tensor, second: tf.Tensor, flip_first: bool = False, flip_second: bool = False) -> tf.Tensor:
    if first.dtype == tf.float32 and first.shape.rank == 2:  # oneDNN's plain product is slow on many rows of 2**n
        first, second = tf.expand_dims(first, 0), tf.expand_dims(second, 0)
    return tf.matmul(first, second, adjoint_a=flip_first, adjoint_b=flip_second)


def _batch_by_one_matrix(op: tf.Operation) -> tf.Tensor | None:
    """As `Dense` makes for a sequence. All its rows can be one matrix."""
    first, second = op.inputs
    if second.shape.rank == 2 and not op.get_attr("adj_x"):
        return _product(_rows(first), second, flip_second=op.get_attr("adj_y"))
    return None


def _sum_of_products(op: tf.Operation) -> tf.Tensor | None:
    """The gradient of that matrix, which TensorFlow works out for each sequence and then sums."""
    product, axes = op.inputs[0].op, tf.get_static_value(op.inputs[1])
    if product.type != "BatchMatMulV2" or not product.get_attr("adj_x") or product.get_attr("adj_y") or axes is None:
        return None
    first, second = product.inputs
    is_whole_sum = all(size == 1 or axis in axes.flat for axis, size in enumerate(first.shape[:-2]))
    keeps_matrix = op.outputs[0].shape.num_elements() == first.shape[-1] * second.shape[-1]
    if first.shape[:-1] == second.shape[:-1] and is_whole_sum and keeps_matrix:
        return _product(_rows(first), _rows(second), flip_first=True)
    return None


def _einsum(op: tf.Operation) -> tf.Tensor | None:
    """TensorFlow's own kernel does not reach oneDNN."""
    parts = re.fullmatch(r"([\w.]+),([\w.]+)->([\w.]+)", op.get_attr("equation").decode())
    if not parts:
        return None
    tensors = [*op.inputs, op.outputs[0]]
    first, second, result = (_letters(part, t.shape.rank) for part, t in zip(parts.groups(), tensors, strict=True))
    sizes = {
        (a, size)
        for axes, t in zip((first, second), op.inputs, strict=True)
        for a, size in zip(axes, t.shape, strict=True)
    }
    counts = [sum(axis in axes for axes in (first, second, result)) for axis, _ in sizes]
    is_broadcast = len(sizes) > len(size := dict(sizes))
    if is_broadcast or min(counts) < 2 or any(len(set(axes)) < len(axes) for axes in (first, second, result)):
        return None
    left, right = op.inputs
    if next((axis in second for axis in result if (axis in first) != (axis in second)), False):
        first, second, left, right = second, first, right, left  # so that the result needs no transposing
    batch = [axis for axis in result if axis in first and axis in second]
    summed = [axis for axis in first if axis not in result]
    rows, columns = ([axis for axis in result if axis in own and axis not in batch] for own in (first, second))

    def as_matrices(tensor: tf.Tensor, axes: str, down: list[str], across: list[str]) -> tuple[tf.Tensor, bool]:
        is_flipped = axes[-1] in down
        groups = [batch, across, down] if is_flipped else [batch, down, across]
        shape = [math.prod(size[axis] for axis in group) for group in groups]
        return _shaped(_ordered(tensor, axes, sum(groups, [])), shape if batch else shape[1:]), is_flipped  # noqa: RUF017

    (left, flip_left), (right, flip_right) = (
        as_matrices(left, first, rows, summed),
        as_matrices(right, second, summed, columns),
    )
    axes = "".join(batch + rows + columns)
    return _ordered(_shaped(_product(left, right, flip_left, flip_right), [size[a] for a in axes]), axes, list(result))


def _letters(axes: str, rank: int) -> str:
    """With a digit for each axis that the dots stand for, counted from the last as broadcasting does."""
    return axes.replace("...", "".join(map(str, reversed(range(rank - len(axes) + 3)))))


def _ordered(tensor: tf.Tensor, axes: str, order: list[str]) -> tf.Tensor:
    return tensor if list(axes) == order else tf.transpose(tensor, list(map(axes.index, order)))


def _pointwise_convolution(op: tf.Operation) -> tf.Tensor | None:
    """A 1x1 kernel is a matrix, and as one it has a faster gradient."""
    if op.type == "Conv2D":
        (inputs, kernel), outputs = op.inputs, op.outputs[0]
    elif op.type == "Conv2DBackpropInput":
        (_, kernel, outputs), inputs = op.inputs, op.outputs[0]
    else:
        (inputs, _, outputs), kernel = op.inputs, op.outputs[0]
    is_plain = op.get_attr("data_format") == b"NHWC" and op.get_attr("strides") == [1] * 4
    if not (is_plain and kernel.shape[:3] == [1, 1, inputs.shape[3]] and inputs.shape[:3] == outputs.shape[:3]):
        return None
    if op.type == "Conv2D":
        return _product(_rows(inputs), _rows(kernel))
    if op.type == "Conv2DBackpropInput":
        return _product(_rows(outputs), _rows(kernel), flip_second=True)
    return _product(_rows(inputs), _rows(outputs), flip_first=True)


def _depthwise_convolution(op: tf.Operation) -> tf.Tensor | None:
    """oneDNN is fast for some shapes alone, and takes up to 100 times as long for the others."""
    kernel = op.outputs[0] if op.type.endswith("Filter") else op.inputs[1]
    inputs = op.outputs[0] if op.type.endswith("Input") else op.inputs[0]
    if kernel is op.outputs[0] and max(kernel.shape[:2]) > 3:
        return _in_type(op, tf.float64)  # which oneDNN leaves to TensorFlow's own kernel
    is_usual = kernel.shape[:2] == [3, 3] and kernel.shape[3] == 1 and op.get_attr("strides") == [1] * 4
    is_fast = kernel.dtype == tf.float32 or (is_usual and min(inputs.shape[1:3]) > 2)
    return None if is_fast else _in_type(op, tf.float32)


def _in_type(op: tf.Operation, dtype: tf.DType) -> tf.Tensor:
    own = op.outputs[0].dtype
    inputs = [tf.cast(each, dtype) if each.dtype == own else each for each in op.inputs]
    return tf.cast(edits.copy(op, inputs, {own: dtype}).outputs[0], own)


_RULES = {
    "BatchMatMulV2": _batch_by_one_matrix,
    "Sum": _sum_of_products,
    "Einsum": _einsum,
    "StatelessRandomUniformV2": faster_uniform,
    **{f"Conv2D{kind}": _pointwise_convolution for kind in ("", "BackpropInput", "BackpropFilter")},
    **{f"DepthwiseConv2dNative{kind}": _depthwise_convolution for kind in ("", "BackpropInput", "BackpropFilter")},
}
TYPES = {"MatMul", *_RULES}
