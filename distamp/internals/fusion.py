"""On the CPU, compiles with XLA what lies between a graph's matrix ops. Those stay with oneDNN, which is faster.

It works on the finished trace, after differentiation, so it serves any layer and any order of derivative.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import control_flow_util_v2

from distamp.internals import graph_edits as edits
from distamp.internals import graphs, lowering

LEAST_WORK = 2**16  # elements that a group's ops read; for fewer, a call of XLA costs more than it saves

_ELEMENTWISE = {
    *("Add", "AddV2", "AddN", "BiasAdd", "Sub", "Mul", "RealDiv", "DivNoNan", "MulNoNan", "Neg", "Abs", "Sign"),
    *(
        "Square",
        "SquaredDifference",
        "Pow",
        "Sqrt",
        "Rsqrt",
        "Reciprocal",
        "Exp",
        "Expm1",
        "Log",
        "Log1p",
        "Sin",
        "Cos",
    ),
    *(
        "Tanh",
        "Sigmoid",
        "Erf",
        "Erfc",
        "Relu",
        "Relu6",
        "LeakyRelu",
        "Elu",
        "Selu",
        "Softplus",
        "Softmax",
        "LogSoftmax",
    ),
    *("TanhGrad", "SigmoidGrad", "ReluGrad", "Relu6Grad", "LeakyReluGrad", "EluGrad", "SeluGrad", "SoftplusGrad"),
    *("SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "BiasAddGrad", "Maximum", "Minimum", "Select", "SelectV2", "Cast"),
    *("Greater", "GreaterEqual", "Less", "LessEqual", "LogicalAnd", "LogicalOr", "LogicalNot", "ZerosLike", "OnesLike"),
    *("Identity", "StopGradient", "Squeeze", "Pack", "Unpack"),
}
# Their integer inputs are axes or sizes. Max and Equal are left out: a maximum's gradient looks for equal numbers,
# which it would not find if XLA worked one side out again with other rounding.
_WITH_CONSTANTS = {
    *(
        "Reshape",
        "ExpandDims",
        "BroadcastTo",
        "Tile",
        "Fill",
        "Sum",
        "Mean",
        "Transpose",
        "ConcatV2",
        "Split",
        "SplitV",
    ),
    *("Slice", "StridedSlice", "StridedSliceGrad", "Pad"),
}
_MOVES = {"Cast", "Transpose", "ConcatV2", "Split", "SplitV", "Slice", "StridedSlice", "Fill", "ZerosLike"}
_FUSABLE = _ELEMENTWISE | _WITH_CONSTANTS
_PURE = _FUSABLE - {"Identity"} | lowering.TYPES
_TYPES = (tf.float32, tf.bfloat16, tf.bool, tf.uint8)  # fp16 is emulated, for the sake of its exact overflows
_BODIES = {"While": ("body",), "If": ("then_branch", "else_branch")}


def fused(trace: Any) -> Any:
    """A concrete function in the place of this one, whose graph it takes over. Keep that one, which owns the graph."""
    if not _fuse(trace.graph):
        return trace
    return type(trace).from_func_graph(trace.graph, trace.function_type, trace._attrs)


def _fuse(graph: tf.Graph) -> bool:
    """Returns whether it has changed anything."""
    has_changed = False
    with graph.as_default():
        for op in edits.live_ops(graph):
            if op.type == "IdentityN" and not op.control_inputs:  # which tf.custom_gradient leaves behind
                for old, new in zip(op.outputs, op.inputs, strict=True):
                    edits.replace(old, new)
            has_changed |= lowering.lower(op)
            for key, (body, _) in zip(_BODIES.get(op.type.removeprefix("Stateless"), ()), graphs.functions_of(op)):  # noqa: B905
                if _fuse(body):
                    body.name, body.outer_graph, has_changed = f"{body.name}_fused", graph, True
                    op._set_func_attr(key, control_flow_util_v2.create_new_tf_function(body))
        replacements = {old.ref(): new for program in _programs(edits.live_ops(graph)) for old, new in program.call()}
        for old, new in replacements.items():
            edits.replace(old.deref(), new)
    return has_changed or bool(replacements)


def _can_fuse(op: tf.Operation) -> bool:
    if op.type not in _FUSABLE:
        return False
    # An order between two such ops is only a hint. One with any other op may matter, as that with an assertion does.
    is_ordered = any(each.type not in _PURE for each in op.control_inputs) or any(
        each.type not in _FUSABLE for each in op._control_outputs
    )
    if is_ordered or any(output is end for output in op.outputs for end in op.graph.outputs):
        return False
    values = [tensor for tensor in [*op.inputs, *op.outputs] if _constant(op, tensor) is None]
    return all(tensor.dtype in _TYPES and tensor.shape.is_fully_defined() for tensor in values)


def _constant(op: tf.Operation, tensor: tf.Tensor) -> Any:
    """The value of an input that is better compiled in."""
    if op.type in ("Reshape", "BroadcastTo") and tensor is op.inputs[1] and op.outputs[0].shape.is_fully_defined():
        return op.outputs[0].shape.as_list()
    is_small = tensor.shape.is_fully_defined() and tensor.shape.num_elements() <= 64
    if is_small and tensor.op is not op and (tensor.op.type == "Const" or tensor.dtype in (tf.int32, tf.int64)):
        value = tf.get_static_value(tensor)
        return None if value is None else value.tolist()
    return None


def _groups(ops: Sequence[tf.Operation], fusable: set[tf.Operation]) -> list[list[tf.Operation]]:
    """Connected ops that have as many other ops before them, earliest first. So no group can wait for itself."""
    level: dict[tf.Operation, int] = {}
    users = collections.defaultdict(list)
    for op in ops:
        level[op] = max((level[each] + (each not in fusable) for each in edits.before(op)), default=0)
        for each in edits.before(op):
            users[each].append(op)
    # What only the backward pass needs is worked out there, unless it is smaller than what it is made from.
    for op in reversed(ops):
        if op in fusable and _elements(op.outputs) >= max(_elements([tensor]) for tensor in op.inputs):
            level[op] = min(level[user] for user in users[op])

    group_of: dict[tf.Operation, list[tf.Operation]] = {}
    groups = []
    for first in sorted((op for op in ops if op in fusable), key=level.__getitem__):
        if first not in group_of:
            groups.append(group := [first])
            group_of[first] = group
            for op in group:
                for each in [*edits.before(op), *users[op]]:
                    if each in fusable and each not in group_of and level[each] == level[op]:
                        group_of[each] = group
                        group.append(each)
    return groups


def _gains(group: Sequence[tf.Operation]) -> bool:
    """It saves passes over memory. And TensorFlow's own arithmetic on bf16 is slow even in a single op."""
    ops = [op for op in group if op.type not in edits.VIEWS and not _joins_its_product(op)]
    work = [_elements([*op.inputs, *op.outputs]) for op in ops]
    is_slow = any(op.type not in _MOVES and op.outputs[0].dtype == tf.bfloat16 for op in ops)
    return sum(work) >= LEAST_WORK and (is_slow or sum(work) > 1.5 * max(work))


def _joins_its_product(op: tf.Operation) -> bool:
    """oneDNN adds a bias and applies a ReLU in the kernel before them."""
    source = op.inputs[0].op
    if op.type == "Relu":
        return source.type == "FusedBatchNormV3" or (source.type == "BiasAdd" and _joins_its_product(source))
    return op.type == "BiasAdd" and source.type in ("MatMul", "Conv2D")


def _elements(tensors: Sequence[tf.Tensor]) -> int:
    return max(tensor.shape.num_elements() or 0 for tensor in tensors)


def _programs(ops: Sequence[tf.Operation]) -> list[_Program]:
    fusable = {op for op in ops if _can_fuse(op)}
    programs = [_Program(group) for group in _groups(ops, fusable) if _gains(group)]
    program_of = {op: program for program in programs for op in program.members}

    def require(tensor: tf.Tensor) -> None:
        while tensor.op.type in edits.VIEWS and tensor.op in program_of:  # XLA would copy it
            tensor = tensor.op.inputs[0]
        if tensor.op in program_of:
            program_of[tensor.op].outputs[tensor.name] = tensor

    for op in ops:
        for tensor in () if op in program_of else op.inputs:
            require(tensor)
    # What another op has seen is read again, and not worked out anew. A top-k threshold must meet the same numbers.
    seen = {tensor.op for program in programs for tensor in program.outputs.values()}
    repeated = (edits.worth_repeating(ops) & program_of.keys()) - seen
    position = {op: index for index, op in enumerate(ops)}
    for program in reversed(programs):
        program.collect(repeated, position)
        for tensor in program.inputs:
            require(tensor)
    return [program for program in programs if program.outputs]


class _Program:
    def __init__(self, members: Sequence[tf.Operation]) -> None:
        self.members = set(members)
        self.outputs: dict[str, tf.Tensor] = {}
        self.inputs: list[tf.Tensor] = []
        self._ops: list[tf.Operation] = []

    def collect(self, repeated: set[tf.Operation], position: dict[tf.Operation, int]) -> None:
        """Finds the ops that its outputs need, and the tensors that those get from outside."""
        found, inputs = dict.fromkeys(tensor.op for tensor in self.outputs.values()), {}
        pending = list(found)
        while pending:
            op = pending.pop()
            for tensor in (tensor for tensor in op.inputs if _constant(op, tensor) is None):
                if tensor.op not in self.members and tensor.op not in repeated:
                    inputs[tensor.name] = tensor
                elif tensor.op not in found:
                    found[tensor.op] = None
                    pending.append(tensor.op)
        self._ops, self.inputs = sorted(found, key=position.__getitem__), list(inputs.values())

    def call(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Each output with the compiled one."""
        return list(zip(self.outputs.values(), _compiled(self)(*self.inputs), strict=True))

    def run(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        """In fp32. In bf16, XLA would round after each op, which takes most of the time."""
        values = {old.name: _widened(new) for old, new in zip(self.inputs, inputs, strict=True)}
        for op in self._ops:
            arguments = [
                values[each.name]
                if (value := _constant(op, each)) is None
                else _widened(tf.constant(value, each.dtype))
                for each in op.inputs
            ]
            same = edits.copy(op, arguments, {tf.bfloat16: tf.float32})
            values |= {old.name: new for old, new in zip(op.outputs, same.outputs, strict=True)}
        return [_rounded(values[n]) if t.dtype == tf.bfloat16 else values[n] for n, t in self.outputs.items()]

    @functools.cached_property
    def signature(self) -> str:
        """The same for the programs of equal layers, which are then compiled once."""
        tensors = [*self.inputs, *(output for op in self._ops for output in op.outputs)]
        number = {tensor.name: index for index, tensor in enumerate(tensors)}
        steps = [
            (op.type, sorted(op.node_def.attr.items()), [(number.get(t.name), _constant(op, t)) for t in op.inputs])
            for op in self._ops
        ]
        return repr([[(t.shape, t.dtype) for t in tensors], steps, [number[name] for name in self.outputs]])


_traces: dict[str, Any] = {}


def _compiled(program: _Program) -> Any:
    if program.signature not in _traces:
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in program.inputs]
        function = tf.function(lambda *inputs: program.run(*inputs), jit_compile=True, autograph=False)
        _traces[program.signature] = function.get_concrete_function(*specs)
    return _traces[program.signature]


def _rounded(tensor: tf.Tensor) -> tf.Tensor:
    """To the nearest bf16, and to an even one from halfway. XLA's own cast can make a loop five times as slow."""
    bits = tf.bitcast(tensor, tf.uint32)
    upper = tf.bitwise.right_shift(bits + 0x7FFF + (tf.bitwise.right_shift(bits, 16) & 1), 16)
    return tf.bitcast(
        tf.cast(tf.where(tf.math.is_nan(tensor), tf.constant(0x7FC0, tf.uint32), upper), tf.uint16), tf.bfloat16
    )


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor
