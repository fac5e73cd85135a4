"""Reads from a traced forward pass what each tensor depends on, and what is written to variables."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import tensorflow as tf

from distamp.internals.graphs import functions_of

# What a tensor depends on, as bits.
LOCAL, WEIGHTS = 1, 2  # LOCAL: this rank's batch or random draws
_LOCAL_SOURCES = ("Random", "TruncatedNormal", "Multinomial", "IteratorGetNext", "PyFunc")
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "ResourceApply")


class Write(NamedTuple):
    variable: int  # the id of its handle
    op: tf.Operation
    is_local: bool  # whether ranks may write different values


class Dataflow:
    def __init__(self, graph: tf.Graph) -> None:
        self.graph = graph
        self.ops: list[tf.Operation] = []
        self.writes: list[Write] = []
        self._sources: dict[tf.Operation, int] = {}
        self._local_variables: set[int] = set()
        captured = {inner.op: id(outer) for outer, inner in graph.captures}
        arguments = [op for op in graph.get_operations() if op.type == "Placeholder" and op not in captured]
        sizes = (op.outputs[0].shape[0] for op in arguments if op.outputs[0].shape.rank)
        self.examples: int | None = next(sizes, None)  # in the batch, which is the first argument
        self._read(graph, captured, dict.fromkeys(arguments, LOCAL))

    def sources_of(self, tensor: tf.Tensor) -> int:
        return self._sources.get(tensor.op, 0)

    def _read(self, graph: tf.Graph, handles: Mapping[tf.Operation, int], given: Mapping[tf.Operation, int]) -> None:
        for op in graph.get_operations():
            kind, inputs = op.type, op.inputs
            sources = given.get(op, 0) | (LOCAL if any(word in kind for word in _LOCAL_SOURCES) else 0)
            variables = [
                handles[tensor.op] for tensor in inputs if tensor.dtype == tf.resource and tensor.op in handles
            ]
            for tensor in inputs:
                sources |= self.sources_of(tensor)
            if variables and kind.startswith(_WRITES):
                self.writes.append(Write(variables[0], op, bool(sources & LOCAL)))
                self._local_variables.update(variables[:1] if sources & LOCAL else [])
            elif variables:
                sources |= WEIGHTS if any(output.dtype.is_floating for output in op.outputs) else 0
                sources |= LOCAL if self._local_variables.intersection(variables) else 0
                for function, tensors in functions_of(op):
                    pairs = [(inner.op, outer) for inner, outer in zip(function.inputs, tensors, strict=False)]
                    # What a branch or a loop writes also depends on what decides whether it runs.
                    self._read(
                        function,
                        {inner: handles[outer.op] for inner, outer in pairs if outer.op in handles},
                        {inner: sources if "Call" not in kind else self.sources_of(outer) for inner, outer in pairs},
                    )
            self._sources[op] = sources & ~LOCAL if kind == "HorovodAllreduce" else sources
            self.ops.append(op)


def ancestors(tensor: tf.Tensor) -> Iterator[tf.Operation]:
    """The op that makes it, and all those that its value depends on."""
    seen, pending = {tensor.op}, [tensor.op]
    while pending:
        yield (op := pending.pop())
        for earlier in {each.op for each in op.inputs} - seen:
            seen.add(earlier)
            pending.append(earlier)
