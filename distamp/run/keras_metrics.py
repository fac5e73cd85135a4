"""The Keras metrics of `eval.metrics`. Each rank updates them with its own examples, and then they are merged."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from distamp.batch import Batch
from distamp.cluster import watchdog
from distamp.cluster.collectives import Cluster
from distamp.config import schema
from distamp.config.imports import construct
from distamp.errors import DistampError, suggest
from distamp.internals.compiled import Compiled
from distamp.step.dataflow import Dataflow
from distamp.step.forward_state import ForwardState
from distamp.step.merging import candidates_in, rules_for
from distamp.tasks.task import Task, times


def build_metrics(configs: Mapping[str, schema.Metric]) -> dict[str, keras.Metric]:
    metrics = {}
    for name, config in configs.items():
        options = config.options("head")
        if config.name.startswith("keras.") and config.name.endswith("IoU"):  # or it would round the weights down
            options = {"dtype": "float64", **options}
        metrics[name] = construct(f"eval.metrics.{name}", config.name, {}, **options)
        if not isinstance(metrics[name], keras.Metric):
            raise DistampError(f"eval.metrics.{name}: {config.name} should be a Keras metric's class")
    return metrics


class KerasMetrics:
    def __init__(self, cluster: Cluster, configs: Mapping[str, schema.Metric], task: Task) -> None:
        self._cluster, self._configs, self._task = cluster, configs, task
        self._metrics = build_metrics(configs)
        self._update = Compiled(self._update_all, xla=False, first_time=watchdog.patiently)
        self._state: ForwardState | None = None

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset_state()
        if self._state:
            self._state.remember()

    def update(self, outputs: Any, batch: Batch, is_real: tf.Tensor) -> None:
        arguments = outputs, batch.targets, batch.weights, is_real
        if self._state is None:  # also on a rank that has no real example
            flow = Dataflow(self._update.trace(*arguments).graph)
            rules = rules_for(candidates_in(list(self._metrics.values())), flow, ranks=self._cluster.size)
            self._state = ForwardState(rules, self._cluster)
        if is_real[0]:
            self._update(*arguments)

    def results(self) -> dict[str, Any]:
        """Call it on all ranks."""
        assert self._state
        self._state.merge("metrics")
        results: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            result = metric.result()
            parts = (
                {f"{name}/{key}": value for key, value in result.items()}
                if isinstance(result, dict)
                else {name: result}
            )
            results |= {key: keras.ops.convert_to_numpy(value)[()] for key, value in parts.items()}
        return results

    def _update_all(self, outputs: Any, targets: Any, weights: Any, is_real: tf.Tensor) -> None:
        heads = {head.name: head for head in self._task.heads(outputs, targets, weights, apart=True)}
        for name, metric in self._metrics.items():
            wanted = self._configs[name].head
            head = heads.get(str(wanted)) if wanted is not None or len(heads) > 1 else next(iter(heads.values()))
            if head is None:
                raise DistampError(f"eval.metrics.{name}.head should name one output; {suggest(str(wanted), heads)}")
            is_own = getattr(self._task.definition, "takes_one_head", False) or len(heads) == 1
            own_weights = self._task.weights_of(head, head.name) if is_own else head.weights
            # What has no weight is left out, since a metric may ignore weights, or reject a label such as 255.
            weight: tf.Tensor = times(own_weights, is_real)
            weight = weight[..., 0] if weight.shape.rank > 1 and weight.shape[-1] == 1 else weight
            predicted, true, weight = (
                tf.boolean_mask(x, tf.cast(weight, tf.bool)) for x in (head.outputs, head.targets, weight)
            )
            if hasattr(self._task.definition, "for_metric"):
                predicted, true = self._task.definition.for_metric(metric, predicted, true)
            metric.update_state(
                true, predicted, **{} if own_weights is None else {"sample_weight": tf.cast(weight, tf.float32)}
            )
