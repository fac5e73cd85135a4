"""Keeps a few of a forward pass's activations, and works the others out again when the backward pass gets to them.

It copies ops of the trace, so random masks come out the same, and batch norm's statistics move only once.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier

from distamp.internals import graph_edits as edits
from distamp.internals import graphs

_USUAL_LENGTH = 128  # of an axis that varies


def recompute(loss: tf.Tensor, gradients: Sequence[tf.Tensor]) -> None:
    """Edits the current trace, which has just made these."""
    forward = edits.in_order([loss.op])
    is_forward = set(forward)
    backward = [op for op in edits.in_order(each.op for each in gradients) if op not in is_forward]
    activations = _made_from_the_batch(forward)
    kept = {t.name for op in backward for t in edits.values_used_by(op) if t.op in activations}
    for segment in _segments([op for op in forward if op in activations], kept)[:-1]:
        _repeat([op for op in segment if _is_repeatable(op)], activations, backward)


def _made_from_the_batch(forward: Sequence[tf.Operation]) -> set[tf.Operation]:
    """Random masks count too. Weights, and their casts, do not."""
    found: set[tf.Operation] = set()
    for op in forward:
        is_source = "Random" in op.type or (op.type == "Placeholder" and op.outputs[0].dtype != tf.resource)
        if is_source or any(tensor.op in found for tensor in edits.values_used_by(op)):
            found.add(op)
    return found


def _segments(ops: Sequence[tf.Operation], kept: set[str]) -> list[Sequence[tf.Operation]]:
    """As many as make the activations inside one as large as those between all (Chen et al. 2016)."""
    last_use = {tensor.name: index for index, op in enumerate(ops) for tensor in edits.values_used_by(op)}
    changes = [0] * len(ops)
    for index, op in enumerate(ops):
        for tensor in op.outputs:
            changes[index] += _size(tensor)
            changes[last_use.get(tensor.name, index)] -= _size(tensor)
    crossing = list(itertools.accumulate(changes))  # the bytes that a cut after each op would keep
    so_far = list(itertools.accumulate(sum(_size(t) for t in op.outputs if t.name in kept) for op in ops))
    if not (ops and so_far[-1]):
        return []
    count = round(math.sqrt(so_far[-1] / max(statistics.median(crossing), 1)))
    cuts: dict[int, int] = {}  # the narrowest place near each even division
    for index, total in enumerate(so_far):
        if 0 < (division := round(count * total / so_far[-1])) < count:
            cuts[division] = min(cuts.get(division, index), index, key=crossing.__getitem__)
    return [ops[start + 1 : stop + 1] for start, stop in itertools.pairwise([-1, *cuts.values(), len(ops) - 1])]


def _repeat(segment: Sequence[tf.Operation], activations: set[tf.Operation], backward: Sequence[tf.Operation]) -> None:
    members = set(segment)
    users = [op for op in backward if any(tensor.op in members for tensor in edits.values_used_by(op))]
    if not users:
        return
    first = backward.index(users[0])
    earlier = set(backward[:first])
    arriving = [t for op in backward[first:] for t in op.inputs if t.op in earlier and t.dtype.is_floating]
    if not arriving:
        return
    needed = {tensor.op for op in users for tensor in edits.values_used_by(op)} & members
    for op in reversed(segment):
        if op in needed:
            needed |= {tensor.op for tensor in op.inputs} & members
    ops = [op for op in segment if op in needed]
    inputs = {t.name: t for op in ops for t in op.inputs if t.op in activations and t.op not in members and _size(t)}

    # The copies wait for the first gradient that arrives. Otherwise they would run at once, or be optimised away.
    gradient = next((tensor for tensor in arriving if tensor.shape.rank), arriving[0])
    values = dict(zip(inputs, _after(gradient, list(inputs.values()), backward[first:]), strict=True))
    for op in ops:
        same = edits.copy(op, [values.get(tensor.name, tensor) for tensor in op.inputs])
        for old, new in zip(op.outputs, same.outputs, strict=True):
            values[old.name] = new
            edits.replace(old, new, [user for user in old.consumers() if user in users])


def _after(gradient: tf.Tensor, tensors: Sequence[tf.Tensor], later: Sequence[tf.Operation]) -> list[tf.Tensor]:
    if not graphs.is_under_xla():
        with tf.control_dependencies([gradient]):
            return [tf.ensure_shape(tensor, tensor.shape) for tensor in tensors]
    passed = xla_optimization_barrier([gradient, *tensors])
    for old, new in zip([gradient, *tensors], passed, strict=True):
        new.set_shape(old.shape)
    edits.replace(gradient, passed[0], later)  # XLA takes out of a barrier what nothing uses
    return list(passed[1:])


def _is_repeatable(op: tf.Operation) -> bool:
    """Horovod's ops do not declare that they have effects."""
    has_effects = op.op_def.is_stateful or op.type.startswith("Horovod") or op.type == "Placeholder"
    return not has_effects and all(tensor.dtype != tf.variant for tensor in [*op.inputs, *op.outputs])


def _size(tensor: tf.Tensor) -> int:
    if tensor.dtype in (tf.variant, tf.resource, tf.string) or tensor.shape.rank is None:
        return 0
    return int(math.prod(size or _USUAL_LENGTH for size in tensor.shape) * tensor.dtype.size)
