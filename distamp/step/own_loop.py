"""`optimizer.apply` in a step that is not distamp's, where the forward pass is over when the optimizer hears of it."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from distamp.cluster.devices import HOST
from distamp.cluster.launch import init
from distamp.errors import DistampError
from distamp.internals import graphs
from distamp.internals.layers import Variable, all_layers, find_owners
from distamp.internals.optimizers import index_in, trained_by
from distamp.step import means, traps
from distamp.step.dataflow import Dataflow
from distamp.step.forward_state import ForwardState
from distamp.step.merging import candidates_in, rules_for
from distamp.step.update import Gradients

if TYPE_CHECKING:
    from distamp.step.optimizer import DistributedOptimizer

_USE_OUR_STEP = "replace your step with distamp.TrainStep(model, optimizer, loss_function)"


class OwnLoop:
    """With `has_host`, the caller is a model's own `train_step` under `fit`, which merges the forward state itself."""

    def __init__(self, optimizer: "DistributedOptimizer", variables: Sequence[Variable], *, has_host: bool) -> None:
        self._cluster, self._optimizer = init(), optimizer
        self.models = find_owners(variables)
        if not has_host:
            _refuse_batch_norm(all_layers(self.models), self._cluster.size)
        self._update = optimizer.join(self.models, variables, optimizer.accumulate)
        self._candidates = {} if has_host else candidates_in(self.models)
        self._state: ForwardState | None = None
        self._before = {id(each.variable): tf.identity(each.variable.value) for each in self._candidates.values()}
        self._missing: frozenset[int] = frozenset()
        with tf.device(HOST):  # all ranks take the same branch on it, and on the host no GPU waits for it
            self._calls = tf.Variable(0, dtype=tf.int64, trainable=False)

    def apply(self, tensors: Sequence[Any], variables: Sequence[Variable], weight: tf.Tensor | float) -> None:
        accumulate = self._optimizer.accumulate
        taped_in, means.active.taped_in = means.active.taped_in, False
        if taped_in is graphs.current_graph() and not means.active.factor and self._cluster.size * accumulate > 1:
            raise DistampError(
                "the loss is a sum, or a mean by a mask or by weights, whose divisor is not that of the global batch "
                f"in a step of your own; {_USE_OUR_STEP}"
            )
        if all(tensor is None for tensor in tensors) and self._cluster.size == 1:
            raise DistampError("no variable has a gradient; the loss must depend on the model's output")
        in_order: list[Any] = [None] * len(trained_by(self._optimizer))
        for tensor, variable in zip(tensors, variables, strict=True):
            if tensor is not None:
                is_full = isinstance(weight, float)
                in_order[index_in(self._optimizer, variable) or 0] = (
                    tensor if is_full else tf.convert_to_tensor(tensor) * weight
                )
        self._state = self._state or self._find_state()
        gradients = Gradients.of(in_order, weight)
        self._missing |= gradients.missing
        if accumulate == 1:
            self._finish(gradients)
            return
        self._update.accumulate(gradients)
        with tf.device(HOST):
            is_complete = self._calls.assign_add(1) == accumulate
        tf.cond(is_complete, self._finish_accumulated, lambda: None)

    def flush(self) -> None:
        """Updates from the micro-batches so far, if there are any."""
        if self._calls.numpy():
            self._finish_accumulated()

    def _finish_accumulated(self) -> None:
        with tf.device(HOST):
            self._calls.assign(0)
        self._finish(self._update.take_accumulated())

    def _finish(self, gradients: Gradients) -> None:
        assert self._state
        buckets = self._update.exchange(self._update.send(gradients, self._state))
        with self._update.on_own_shard():
            self._update.receive(buckets, self._state, self._missing, branchless=self._cluster.on_gpu)

    def _find_state(self) -> ForwardState:
        """The forward pass may have run in another graph or in none, so the models are also traced by themselves."""
        graph = graphs.current_graph()
        flow = Dataflow(graph) if graph and self._candidates else None
        if flow:
            traps.refuse_traps(flow)
        if not (flow and flow.writes):
            flow = self._flow_of_models() if any(each.rule is None for each in self._candidates.values()) else None
        rules = rules_for(self._candidates, flow, ranks=self._cluster.size)
        state = ForwardState(rules, self._cluster, self._optimizer.accumulate)
        with graphs.outside_the_trace():
            state.remember(self._before)
        return state

    def _flow_of_models(self) -> Dataflow | None:
        def forward() -> None:
            for model in (model for model in self.models if isinstance(model, keras.Model)):
                inputs = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in model.inputs]
                model(inputs if len(inputs) > 1 else inputs[0], training=True)

        with (
            graphs.outside_the_trace(),
            contextlib.suppress(AttributeError, ValueError),
        ):  # a subclass does not know its inputs
            flow = Dataflow(tf.function(forward, autograph=False).get_concrete_function().graph)
            return flow if flow.writes else None
        return None


def _refuse_batch_norm(layers: Sequence[keras.Layer], ranks: int) -> None:
    computes_in_fp16 = any(layer.compute_dtype == "float16" for layer in layers)
    for layer in layers:
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            if layer.synchronized and ranks > 1:
                raise DistampError(f"{layer.name} has synchronized=True, which Keras alone ignores; {_USE_OUR_STEP}")
            if computes_in_fp16:
                raise DistampError(
                    f"an fp16 overflow reaches the statistics of {layer.name} before the optimizer sees it; "
                    f"{_USE_OUR_STEP}"
                )
