"""Runs a user's function on one micro-batch, so that all ranks together get what one process would."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from distamp import batch as batches
from distamp.cluster import watchdog
from distamp.cluster.collectives import Cluster
from distamp.errors import DistampError
from distamp.internals import graphs
from distamp.internals.compiled import Compiled, TraceAgain
from distamp.internals.fused_layers import fused_layers
from distamp.internals.fusion import fused
from distamp.internals.layers import all_layers, name_of, tf_variable, variables_of
from distamp.internals.randomness import Stream
from distamp.internals.synchronized_norm import synchronized, synchronized_among
from distamp.step import context, means, traps
from distamp.step.dataflow import Dataflow
from distamp.step.forward_state import ForwardState
from distamp.step.merging import candidates_in, require_unchanged, rules_for
from distamp.step.precision import is_rewritten

_MOST_DIVISORS = 256
# The models of all steps. A GAN's discriminator step also moves the statistics of the generator's batch norm.
_models: weakref.WeakValueDictionary[int, keras.Layer] = weakref.WeakValueDictionary()


class Outcome(NamedTuple):
    result: Any
    state: ForwardState
    faults: dict[str, tf.Tensor]


class Forward:
    """Gives `function` its random draws and its divisors, and finds out which variables it writes.

    Args:
        things: the models and variables that it is known to use.
        position: gives the number of updates so far. Without one, the function evaluates.
        xla: whether its caller compiles it. None: on a GPU, if all layers allow it.
    """

    def __init__(
        self,
        cluster: Cluster,
        function: Callable[[Any], Any],
        things: Sequence[Any],
        *,
        metrics: Callable[[], Sequence[keras.Metric]] = list,
        position: Callable[[], tf.Tensor] | None = None,
        seed: object = 0,
        accumulate: int = 1,
        xla: bool | None = None,
        eager: bool = False,
        shares_divisors: bool = True,
    ) -> None:
        self._cluster, self._function, self._things, self._metrics = cluster, function, list(things), metrics
        self._position, self._key, self._accumulate = position, (seed, cluster.rank), accumulate
        self._tracked = context.active.tracked
        self._name = f"forward{next(cluster.serial_numbers)}"
        _models.update({id(thing): thing for thing in things if isinstance(thing, keras.Layer)})
        layers = all_layers(things)
        if xla is None:
            # XLA has no deterministic form of some gradients, such as that of max pooling.
            is_barred = is_rewritten("fp16") or graphs.is_op_determinism_enabled()
            xla = cluster.on_gpu and not is_barred and all(layer.supports_jit for layer in layers)
        if xla and position and self._synchronized(layers):
            xla = False
            if cluster.rank == 0:
                print("note: XLA is off, since it cannot compile the allreduce in synchronised batch norm", flush=True)
        self.xla, self.eager = xla and not eager, eager
        # An eager step is for reading the layers' own code.
        self._is_plain = eager or os.environ.get("DISTAMP_FUSE_LAYERS") == "0"
        # TensorFlow's rewrite to half precision cannot see into what XLA compiles.
        self.fuses = not (self._is_plain or self.xla or cluster.on_gpu or is_rewritten("fp16") or is_rewritten("bf16"))
        self._states: dict[Any, ForwardState] = {}
        self._eager_flow: list[Dataflow | None] = []
        # Sums of each divisor and of the examples over the global batch. The last row stays 1.
        self._totals = tf.Variable(tf.ones((_MOST_DIVISORS, 2)), trainable=False)
        self._is_whole_batch = cluster.size == accumulate == 1 or not shares_divisors
        self._needs_counting = False
        self._count = self.compile(self._divisors_of, xla=False)

    def compile(self, function: Callable[..., Any], *, xla: bool) -> Any:
        if self.eager:
            return function
        return Compiled(function, xla=xla, rewrite=fused if self.fuses else None, first_time=watchdog.patiently)

    def count(self, micro_batches: Sequence[tuple[Any, tf.Tensor]]) -> None:
        """Call it before each update, once the function has been traced, with each micro-batch and its number."""
        if self._needs_counting:
            own = tf.add_n([self._count(*each) for each in micro_batches])
            self._totals.scatter_update(tf.IndexedSlices(self._cluster.allreduce(own, "divisors"), tf.range(len(own))))

    def __call__(self, batch: Any, number: tf.Tensor | int = 0, *, merges_each: bool = False) -> Outcome:
        """`number` counts the micro-batches since the state was last merged, unless the caller `merges_each`."""
        graph, candidates = graphs.current_graph(), self._candidates()
        self._last_read = candidates  # the trace would fail if a model that the program has dropped were freed now
        ours = graphs.variables_used_in(graph) if graph else []
        before = {id(each.variable): tf_variable(each.variable).read_value() for each in candidates.values()}
        with self._surroundings(batch, number, self._factors(batch)) as faults:
            result = self._function(batch)
            if batches.current.batch and not self.eager:
                traps.refuse_half_augmented(batch, batches.current.batch)

        known, candidates = candidates, self._candidates()
        if graph and candidates.keys() - known.keys():
            raise TraceAgain
        for new in (candidates[key].variable for key in candidates.keys() - known.keys()):  # a metric's first use
            before[id(new)] = tf.zeros(new.shape, new.dtype)
        flow = Dataflow(graph) if graph else self._flow_of_eager(batch, candidates)
        if graph and flow:
            traps.refuse_traps(flow)
            self._require_tracked(graph, ours)
        if flow is None and self._cluster.size > 1:
            require_unchanged(candidates, before)
        rules = rules_for(candidates, flow, ranks=self._cluster.size)
        key = tuple((id(candidate.variable), rule) for candidate, rule in rules)
        if key not in self._states:
            self._states[key] = ForwardState(rules, self._cluster, self._accumulate)
        self._states[key].remember(before, when=None if merges_each or isinstance(number, int) else number == 0)
        return Outcome(result, self._states[key], faults)

    def _known(self) -> list[Any]:
        return [*self._things, *(_models.values() if self._tracked is None else self._tracked.values())]

    def _candidates(self) -> dict[int, Any]:
        # An eager pass does not show which variables it uses, so it is not charged with those of other steps.
        is_blind = self.eager and self._tracked is None
        return candidates_in(self._things if is_blind else self._known(), self._metrics())

    def _synchronized(self, layers: Sequence[keras.Layer]) -> list[keras.Layer]:
        return synchronized_among(layers) if self._cluster.size > 1 else []

    @contextlib.contextmanager
    def _surroundings(
        self, batch: Any, number: tf.Tensor | int, factor: means.Factor
    ) -> Iterator[dict[str, tf.Tensor]]:
        layers, position = all_layers(self._things), self._position
        with contextlib.ExitStack() as stack:
            stack.enter_context(graphs.making_variables_at_once())
            if position:
                first = position() * self._accumulate  # read now, since the function may make the update itself
                stack.enter_context(Stream(self._key, lambda: first + number))
                stack.enter_context(synchronized(self._synchronized(layers), self._cluster.allreduce, self._name))
            if position and not self._is_plain:
                stack.enter_context(fused_layers(layers, on_gpu=self._cluster.on_gpu, xla=self.xla))
            batches.current.batch = batch if isinstance(batch, batches.Batch) else None
            means.active.factor, traps.active.graph, traps.active.faults = factor, graphs.current_graph(), {}
            try:
                yield traps.active.faults
            finally:
                batches.current.batch = means.active.factor = traps.active.graph = traps.active.faults = None

    def _factors(self, batch: Any, asked: list[tf.Tensor] | None = None) -> means.Factor:
        graph, rows = graphs.current_graph(), [] if asked is None else asked

        def factor(divisor: tf.Tensor | None) -> tf.Tensor:
            if self._is_whole_batch:
                return tf.ones(())
            if graphs.current_graph() is not graph or len(rows) == _MOST_DIVISORS - 1:
                raise DistampError(
                    "a sum, or a mean by a mask or by weights, needs all ranks; make it outside any branch, loop or "
                    f"tf.function of your own, and make fewer than {_MOST_DIVISORS} of them"
                )
            own = tf.stop_gradient(tf.cast([0 if divisor is None else divisor], tf.float32))
            rows.append(tf.concat([own, [tf.cast(size_of(batch), tf.float32)]], axis=0))
            if asked is not None:
                return tf.ones(())
            if self._accumulate == 1 and not self.xla:
                # Times a variable, since TensorFlow would work out an allreduce of constants ahead of the step.
                totals = self._cluster.allreduce(rows[-1] * self._totals[-1], f"{self._name}_divisor{len(rows)}")
            elif self.eager:
                raise DistampError(
                    "an eager step cannot accumulate a sum or a mean by weights; accumulate 1, or compile it"
                )
            else:
                self._needs_counting, totals = True, self._totals[len(rows) - 1]
            shares = tf.math.divide_no_nan(rows[-1], totals)
            return (1 if divisor is None else shares[0]) / shares[1]

        return factor

    def _divisors_of(self, batch: Any, number: tf.Tensor) -> tf.Tensor:
        """Divisors seldom depend on more than the targets, so this leaves out nearly all of the function."""

        def divisors(arguments: tuple[Any, tf.Tensor]) -> tf.Tensor:
            asked: list[tf.Tensor] = []
            with self._surroundings(*arguments, self._factors(arguments[0], asked)):
                self._function(arguments[0])
            return tf.stack(asked)

        return graphs.without_side_effects(divisors, (batch, number))((batch, number))

    def _flow_of_eager(self, batch: Any, candidates: dict[int, Any]) -> Dataflow | None:
        """Only a trace shows how a variable of the user's own is written. Code that is being debugged may have none."""
        if not self._eager_flow:
            self._eager_flow.append(None)
            if any(candidate.rule is None for candidate in candidates.values()):

                def once(batch: Any) -> None:
                    with self._surroundings(batch, 0, lambda divisor: tf.ones(())):
                        self._function(batch)

                with contextlib.suppress(Exception):
                    self._eager_flow[0] = Dataflow(
                        tf.function(once, autograph=False).get_concrete_function(batch).graph
                    )
        return self._eager_flow[0]

    def _require_tracked(self, graph: tf.Graph, ours: list[tf.Variable]) -> None:
        if self._tracked is None:
            return
        known = {id(tf_variable(v)) for thing in [*self._known(), *ours, self._totals] for v in variables_of(thing)}
        for variable in graphs.variables_used_in(graph):
            if id(variable) not in known:
                raise DistampError(
                    f"the loss uses the variable {name_of(variable)}, which nothing trains or tracks; to train it, "
                    "give it to the step, as in TrainStep([model, it], ...), and to keep it as it is, such as a "
                    "teacher, name it or its model in run.track(...)"
                )


def size_of(batch: Any) -> tf.Tensor | int:
    """The number of examples in it."""
    first = next((part for part in tf.nest.flatten(batch) if len(getattr(part, "shape", ()))), None)
    return 1 if first is None else first.shape[0] or tf.shape(first)[0]
