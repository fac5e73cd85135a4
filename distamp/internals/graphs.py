"""What TensorFlow keeps private about traced graphs."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.eager import context, record
from tensorflow.python.framework.config import is_op_determinism_enabled
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2

__all__ = ["is_op_determinism_enabled"]

# The attributes that name the functions which an op runs, and how many of its inputs come before their arguments.
_CALLS = {
    **dict.fromkeys(["PartitionedCall", "StatefulPartitionedCall"], (("f",), 0)),
    **dict.fromkeys(["If", "StatelessIf"], (("then_branch", "else_branch"), 1)),
    **dict.fromkeys(["While", "StatelessWhile"], (("body",), 0)),
}

# distamp's own code has no `if` on a tensor, and converting it would slow every start.
autograph_config.CONVERSION_RULES = (autograph_config.DoNotConvert("distamp"), *autograph_config.CONVERSION_RULES)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function in which Python's `if` and `for` work on tensors, as under tf.function."""
    try:
        inspect.getsource(function)
    except OSError:  # typed at a prompt, where AutoGraph could only warn
        return function
    except TypeError:  # an object or a partial, which AutoGraph looks into
        pass
    converted = tf.__internal__.autograph.tf_convert(function, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
    return lambda *arguments: (function if tf.executing_eagerly() else converted)(*arguments)


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """Like `tf.init_scope`. A tf.function also does not learn of variables made here, and so is not traced twice."""
    graph = tf.compat.v1.get_default_graph()
    creators, graph._variable_creator_stack = graph._variable_creator_stack, []
    try:
        with tf.init_scope():
            yield
    finally:
        graph._variable_creator_stack = creators


def making_variables_at_once() -> contextlib.AbstractContextManager[None]:
    """A layer that is built during a trace gets its first weights then, and not when the trace first runs."""

    def make(make_later: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        if tf.is_symbolic_tensor(options["initial_value"]):
            return make_later(**options)
        with outside_the_trace():
            return default_variable_creator_v2(None, **options)

    return tf.variable_creator_scope(make)


def variables_used_in(graph: tf.Graph) -> list[tf.Variable]:
    """So far, in a graph that is still being traced."""
    return list(graph._watched_variables)


def is_under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_taped(tensor: tf.Tensor) -> bool:
    return bool(record.should_record_backprop([tensor]))


def functions_of(op: tf.Operation) -> Iterator[tuple[tf.Graph, Sequence[tf.Tensor]]]:
    """The graphs that a call, a branch or a loop runs, each with the tensors that it gets."""
    attributes, skipped = _CALLS.get(op.type, ((), 0))
    for attribute in attributes:
        function = op.graph._get_function(op.get_attr(attribute).name)
        yield function.graph or function_def_to_graph(function.cached_definition), op.inputs[skipped:]


def without_side_effects(function: Callable[..., tf.Tensor], argument: Any) -> Callable[[Any], tf.Tensor]:
    """Of all that `function` does with an argument of these shapes, only what its result depends on."""

    def tensors_of(structure: Any) -> list[tf.Tensor]:
        return [part for part in tf.nest.flatten(structure, expand_composites=True) if tf.is_tensor(part)]

    def flat(*tensors: tf.Tensor) -> tf.Tensor:
        given = iter(tensors)
        return function(
            tf.nest.map_structure(lambda x: next(given) if tf.is_tensor(x) else x, argument, expand_composites=True)
        )

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors_of(argument)]
    whole = tf.compat.v1.wrap_function(flat, specs)
    pruned = whole.prune(whole.inputs[: len(specs)], whole.outputs[0])
    return lambda argument: pruned(*tensors_of(argument))


@contextlib.contextmanager
def optimized_nodes() -> Iterator[list[tf.compat.v1.NodeDef]]:
    """Once the block has ended, the nodes of the largest graph that first ran in it, after TensorFlow's rewrites."""
    nodes: list[tf.compat.v1.NodeDef] = []
    with context.collect_graphs(optimized=True) as graphs:
        yield nodes
    nodes += max((graph.node for graph in graphs), key=len, default=())
