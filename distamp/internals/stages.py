"""Compiles a backward pass as several XLA programs, so that each result is out before the later ones are begun."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from distamp.internals import graph_edits as edits


def in_stages(function: Callable[..., list[tf.Tensor]], *arguments: Any) -> list[tf.Tensor]:
    """Calls it in the current trace. Each of its results that holds gradients ends a stage."""
    trace = tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*arguments)
    plan = _Plan(trace.graph)
    if len(plan.ends) < 2:
        return list(trace(*arguments))
    given = [each for each in tf.nest.flatten(arguments, expand_composites=True) if tf.is_tensor(each)]
    values = {inner.name: outer for inner, outer in zip(trace.inputs, [*given, *trace.captured_inputs], strict=True)}
    delays: list[tf.Tensor] = []
    for stage in range(len(plan.ends)):
        program = tf.function(lambda delays, stage=stage: plan.copy(stage, values), jit_compile=True, autograph=False)
        made = program(delays)
        # For a GPU, TensorFlow starts ops in the order in which they became ready. The op that takes a result is one op
        # away from here and the next stage is two, so the result is taken first. An Identity would be optimised away.
        results = {
            each.name: tf.ensure_shape(made[each.name], each.shape) for each in plan.results if each.name in made
        }
        delays = [tf.ensure_shape(each, each.shape) for each in results.values()]
        values.update(made | results)
    return [values[result.name] for result in plan.results]


class _Plan:
    """Which stage runs each op of a graph, and which tensors one stage hands to a later one."""

    def __init__(self, graph: tf.Graph) -> None:
        self.results = [output.op.inputs[0] for output in graph.outputs]  # the outputs wait for all side effects
        live = edits.in_order([*(result.op for result in self.results), *graph.control_outputs])
        self._ops = [op for op in live if op.type != "Placeholder"]
        self._repeated = edits.worth_repeating(self._ops)
        # For each op, the position of the last op of the backward pass that it needs.
        self._needs: dict[tf.Operation, int] = {}
        for position, op in enumerate(self._ops):
            inherited = max((self._needs.get(each, -1) for each in edits.before(op)), default=-1)
            self._needs[op] = position if edits.BACKWARD in op.name else inherited
        self.ends = sorted({self._needs.get(result.op, -1) for result in self.results} - {-1})
        while len(self.ends) > 1 and (bound := self._assign()):
            del self.ends[bound]

    def _assign(self) -> slice | None:
        """Returns the ends that must go, if a tensor that cannot leave XLA would cross them."""
        earliest = {op: min(bisect.bisect_left(self.ends, self._needs[op]), len(self.ends) - 1) for op in self._ops}
        stages = {result.op: earliest.get(result.op, 0) for result in self.results}
        # What follows the backward pass, such as the packing of a bucket, runs in the stage whose result needs it.
        for position, op in reversed(list(enumerate(self._ops))):
            if op in stages:
                stages[op] = earliest[op] if position <= self.ends[-1] else stages[op]
                for each in edits.before(op):
                    stages[each] = min(stages.get(each, stages[op]), stages[op])
        for op in self._ops:  # side effects run as soon as they can
            if op not in stages:
                stages[op] = max([earliest[op], *(stages[each] for each in edits.before(op) if each in earliest)])

        self._members = [{op for op in self._ops if stages[op] == stage} for stage in range(len(self.ends))]
        self._handed_on: list[dict[str, tf.Tensor]] = [{} for _ in self.ends]
        for result in self.results:
            if result.op in earliest:
                self._handed_on[stages[result.op]][result.name] = result
        for stage, members in enumerate(self._members):
            pending = list(members)
            while pending:
                for tensor in edits.values_used_by(pending.pop()):
                    if tensor.op in members or tensor.op not in earliest:
                        continue
                    if tensor.op in self._repeated:
                        members.add(tensor.op)
                        pending.append(tensor.op)
                    elif edits.bytes_of(tensor) < math.inf:
                        self._handed_on[stages[tensor.op]][tensor.name] = tensor
                    else:  # such as the list in which a recurrent layer keeps its states
                        return slice(stages[tensor.op], stage)
        return None

    def copy(self, stage: int, values: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Puts a stage's ops into the current trace, and returns what it hands on, by name."""
        values = dict(values)
        copies: dict[tf.Operation, tf.Operation] = {}
        for op in (op for op in self._ops if op in self._members[stage]):
            if edits.is_known_shape(op):
                values |= {o.name: tf.constant([*i.shape], o.dtype) for i, o in zip(op.inputs, op.outputs, strict=True)}
                continue
            with tf.control_dependencies([copies[each] for each in op.control_inputs if each in copies]):
                copies[op] = edits.copy(op, [values[tensor.name] for tensor in op.inputs])
            values |= {old.name: new for old, new in zip(op.outputs, copies[op].outputs, strict=True)}
        return {name: values[name] for name in self._handed_on[stage]}
