"""Decides how ranks merge each variable that a forward pass writes, from the way in which it is written."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from distamp.errors import DistampError
from distamp.internals.layers import Variable, all_layers, name_of, state_of, tf_variable, variables_of
from distamp.step.dataflow import Dataflow, Write, ancestors

# A moving average; a total; a count of updates; the extremes; rank 0's value.
MEAN, SUM, UPDATES, MAX, MIN, FIRST = "mean", "sum", "updates", "max", "min", "only_first_replica"
_UNCHANGED = {"Identity", "Cast", "Reshape"}
_COMBINED = {"AddV2": SUM, "Add": SUM, "Sub": SUM, "TensorScatterAdd": SUM, "Maximum": MAX, "Minimum": MIN}
_IN_PLACE = {"VariableOp": SUM, "Add": SUM, "Sub": SUM, "Max": MAX, "Min": MIN}  # by the ending of the op's name
_LINEAR = {*_UNCHANGED, "AddV2", "Add", "Sub", "Mul", "RealDiv", "DivNoNan", "Neg", "SelectV2", "ReadVariableOp"}


class Candidate(NamedTuple):
    """A variable that a forward pass may write."""

    variable: Variable
    rule: str | None  # if it is known without a look at the pass
    is_metric: bool = False


def candidates_in(things: Sequence[Any], metrics: Sequence[keras.Metric] = ()) -> dict[int, Candidate]:
    """By the id of each variable's handle."""
    found = []
    for thing in things:
        if not isinstance(thing, keras.Layer | keras.Metric | keras.Optimizer):
            found += [Candidate(variable, _declared(variable)) for variable in variables_of(thing)]
    for layer in all_layers(things):
        if isinstance(layer, keras.layers.BatchNormalization):
            found += [Candidate(variable, MEAN) for variable in state_of(layer) if layer.trainable]
        else:
            found += [Candidate(variable, _declared(variable)) for variable in state_of(layer)]
    for metric in [*metrics, *(thing for thing in things if isinstance(thing, keras.Metric))]:
        found += _candidates_of(metric)
    return {id(tf_variable(candidate.variable).handle): candidate for candidate in found}


def rules_for(candidates: dict[int, Candidate], flow: Dataflow | None, *, ranks: int) -> list[tuple[Candidate, str]]:
    """For those that need merging, in an order that all ranks share. Without a trace, any of them may."""
    if flow is None:
        return [(each, each.rule or _guess(each)) for each in candidates.values()]
    writes: dict[int, list[Write]] = {}
    for write in flow.writes:
        writes.setdefault(write.variable, []).append(write)
    rules = []
    for key, own in writes.items():
        if key in candidates and (rule := candidates[key].rule or _rule(candidates[key], own, ranks, flow.examples)):
            rules.append((candidates[key], rule))
    return rules


def require_unchanged(candidates: dict[int, Candidate], before: dict[int, tf.Tensor]) -> None:
    """For a pass that has no trace, and so does not show how it writes a variable."""
    for variable in (each.variable for each in candidates.values() if each.rule is None):
        if not np.array_equal(before[id(variable)], variable.numpy(), equal_nan=True):
            raise DistampError(
                f"{name_of(variable)} is written by code that cannot be traced, so it is not known how to merge it "
                'over the ranks; debug on one rank, or make it with aggregation="mean" or "sum"'
            )


def _candidates_of(metric: keras.Metric) -> list[Candidate]:
    if parts := getattr(metric, "metrics", None):  # a model's compiled metrics
        return [candidate for part in parts for candidate in _candidates_of(part)]
    is_stock = type(metric).update_state.__module__.startswith("keras.")
    return [Candidate(v, SUM if is_stock else _declared(v, unless=SUM), is_metric=True) for v in metric.variables]


def _declared(variable: Variable, unless: str = "") -> str | None:
    aggregation = getattr(variable.aggregation, "name", variable.aggregation)
    rule = str(aggregation).lower()
    return rule if rule in (MEAN, SUM, FIRST) and rule != unless else None


def _guess(candidate: Candidate) -> str:
    return SUM if candidate.is_metric else MEAN


def _rule(candidate: Candidate, writes: list[Write], ranks: int, examples: int | None) -> str | None:
    found = set()
    for write in writes:
        rule, change = _read(write.op)
        if write.is_local or (rule == SUM and candidate.is_metric):
            found.add(None if rule == MEAN and candidate.is_metric else rule)
        elif rule == SUM:
            # All ranks add the same: either the size of their batch, or a count of calls.
            amount = tf.get_static_value(change)
            counts_examples = amount is not None and (examples or 1) > 1 and not (amount % examples).any()
            found.add(SUM if counts_examples else UPDATES)
    if len(found) > 1 or None in found:
        if ranks == 1:
            return FIRST
        raise DistampError(
            f"each rank writes values of its own to {name_of(candidate.variable)}, in a way that cannot be merged; "
            "write it as a sum, a moving average, or `maximum(variable, ...)` or `minimum`. Or make it with "
            'aggregation="only_first_replica" to keep what rank 0 writes, or "mean" to average it'
        )
    return next(iter(found), None)


def _read(write: tf.Operation) -> tuple[str | None, tf.Tensor]:
    """The rule that one write follows, and the tensor that it combines with the old value."""
    handle, value = write.inputs[0].op, write.inputs[-1]

    def uses_old_value(tensor: tf.Tensor) -> bool:
        return handle in ancestors(tensor)

    def is_old_value(tensor: tf.Tensor) -> bool:
        op = _maker(tensor)
        return op.type == "ReadVariableOp" and op.inputs[0].op is handle

    if write.type != "AssignVariableOp":
        rule = next((rule for ending, rule in _IN_PLACE.items() if write.type.endswith(ending)), None)
        if not uses_old_value(value):
            return rule, value
        if rule != SUM:
            return None, value
    elif (top := _maker(value)).type in _COMBINED:
        others = [tensor for tensor in top.inputs if not is_old_value(tensor)]
        is_in_order = top.type != "Sub" or is_old_value(top.inputs[0])
        if len(others) == len(top.inputs) - 1 and is_in_order and not any(map(uses_old_value, others)):
            return _COMBINED[top.type], others[-1]

    after_old_value = {handle}
    relevant = set(ancestors(value))
    for op in write.graph.get_operations():
        if op in relevant and any(tensor.op in after_old_value for tensor in op.inputs):
            after_old_value.add(op)
    is_linear = value.op in after_old_value and all(op.type in _LINEAR for op in after_old_value - {handle})
    has_choice = any(op.type == "SelectV2" and op.inputs[0].op in after_old_value for op in after_old_value)
    return (MEAN if is_linear and not has_choice else None), value


def _maker(tensor: tf.Tensor) -> tf.Operation:
    while tensor.op.type in _UNCHANGED:
        tensor = tensor.op.inputs[0]
    return tensor.op
