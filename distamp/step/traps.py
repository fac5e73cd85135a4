"""Refuses the mistakes in a model or a loss that would train without an error, to a wrong result."""

import threading

import tensorflow as tf

from distamp.batch import Batch
from distamp.errors import DistampError
from distamp.internals import graphs, losses
from distamp.step.dataflow import LOCAL, WEIGHTS, Dataflow, ancestors
from distamp.structure import leaves

_PAIRWISE = {"Sub", "SquaredDifference", "Mul"}
_EXACT_INTEGERS = {tf.bfloat16: 2**8, tf.float16: 2**11}
_ROWS_JUDGED = 8
SOFTMAX_TWICE = "the model gives probabilities, but the loss takes logits; remove its last softmax"


class _Active(threading.local):
    # While a step computes a loss: its graph, and a flag for each message that is true if it applies.
    graph: tf.Graph | None = None
    faults: dict[str, tf.Tensor] | None = None


active = _Active()


def require_logits(outputs: tf.Tensor) -> None:
    """Judges by the values, since a softmax can be written in many ways. The step reads the verdict once."""
    is_in_a_step = active.faults is not None and graphs.current_graph() is active.graph
    if is_in_a_step and outputs.shape.rank and (outputs.shape[-1] or 0) > 1:
        assert active.faults is not None
        rows = tf.cast(tf.stop_gradient(tf.reshape(outputs, [-1, outputs.shape[-1]])[:_ROWS_JUDGED]), tf.float32)
        are_probabilities = (tf.reduce_min(rows) >= 0) & (tf.reduce_max(tf.abs(tf.reduce_sum(rows, -1) - 1)) < 0.02)
        active.faults[SOFTMAX_TWICE] = are_probabilities | active.faults.get(SOFTMAX_TWICE, False)


def refuse_traps(flow: Dataflow) -> None:
    for op in flow.ops:
        if op.type in _PAIRWISE:
            _refuse_broadcast(flow, op)
        elif op.type in ("GatherV2", "ResourceGather"):
            axis = tf.get_static_value(op.inputs[2]) if op.type == "GatherV2" else 0
            is_known = op.type == "GatherV2" and axis is not None and op.inputs[0].shape.rank
            _refuse_rounded_ids(flow, op.inputs[1], op.inputs[0].shape[int(axis)] if is_known else None)
        elif op.type == "OneHot":
            _refuse_rounded_ids(flow, op.inputs[0], tf.get_static_value(op.inputs[1]))


def refuse_half_augmented(given: Batch, augmented: Batch) -> None:
    """For a trace, with the batch that the loss got and the one that `augment` has made of it."""
    for inputs in leaves(given.inputs):
        # Only the ops of a layer have a scope.
        is_image = inputs.dtype == tf.uint8 and (inputs is given.inputs or inputs.shape.rank == 4)
        if is_image and any("/" in op.name for op in inputs.consumers()):
            raise DistampError(
                "the model gets uint8 inputs in training, but evaluation and export divide them by 255; "
                "start the loss with `batch = distamp.augment(batch, config.data.augment)`, which does so too"
            )
    shares = [share for share in leaves(augmented.partner_share) if share is not None]
    if (
        shares
        and not any(share.consumers() for share in shares)
        and any(t.consumers() for t in leaves(augmented.targets))
    ):
        raise DistampError(
            "mixup or cutmix has mixed the inputs, but the loss uses each example's own targets alone; "
            "use task.loss, or weigh in the partners' targets by batch.partner_share"
        )


def _refuse_broadcast(flow: Dataflow, op: tf.Operation) -> None:
    """Outputs of shape (N, 1) against targets of shape (N,) pair each output with every target."""
    short, long = sorted(op.inputs, key=lambda tensor: tensor.shape.rank or 0)
    if not short.shape.rank or short.shape[-1] == 1 or long.shape.rank != short.shape.rank + 1:
        return
    is_crossed = long.shape.as_list() == [*short.shape.as_list(), 1]
    if is_crossed and {flow.sources_of(short), flow.sources_of(long)} == {LOCAL, LOCAL | WEIGHTS}:
        raise DistampError(
            f"the loss combines a tensor of shape {long.shape} with one of shape {short.shape}, which pairs each "
            "output with every example's target; give both one shape, as in outputs[..., 0]"
        )


def _refuse_rounded_ids(flow: Dataflow, indices: tf.Tensor, choices: int | None) -> None:
    if flow.sources_of(indices) != LOCAL:
        return
    for op in ancestors(indices):
        limit = _EXACT_INTEGERS.get(op.outputs[0].dtype) if op.type == "Cast" else None
        if limit and flow.sources_of(op.outputs[0]) and (choices is None or choices > limit + 1):
            raise DistampError(
                f"ids pass through {op.outputs[0].dtype.name} in {op.name}, which rounds those above {limit}; "
                'give them an input of their own, keras.Input(shape, dtype="int64"), and keep them whole numbers'
            )


losses.watch_logits(require_logits)
