"""Evaluation whose result does not depend on the number of ranks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distamp.batch import Batch
from distamp.cluster import watchdog
from distamp.cluster.collectives import Cluster
from distamp.config import Config
from distamp.data.augment import to_model_input
from distamp.internals.compiled import Compiled
from distamp.internals.fusion import fused
from distamp.internals.layers import tf_variable
from distamp.run.keras_metrics import KerasMetrics
from distamp.step.means import Weighted, aligned
from distamp.step.optimizer import DistributedOptimizer
from distamp.tasks.task import Task, times


class Evaluation:
    def __init__(
        self,
        cluster: Cluster,
        config: Config,
        model: Any,
        task: Task,
        batches: Iterable[Any],
        *,
        xla: bool,
        fuses: bool,
    ) -> None:
        self._cluster, self._model, self._task, self._batches = cluster, model, task, batches
        self._normalize = config.data.augment.normalize
        self._metrics = KerasMetrics(cluster, config.eval.metrics, task) if config.eval.metrics else None
        compiled = Compiled(self._sums, xla=xla, rewrite=fused if fuses else None, first_time=watchdog.patiently)
        self._sums_of: Callable[..., Any] = self._sums if config.train.eager else compiled

    def __call__(self, is_interrupted: Callable[[], bool]) -> dict[str, Any] | None:
        """Each score over the whole source, and the number of examples in it. None if it was interrupted."""
        totals: list[tf.Tensor] = []
        if self._metrics:
            self._metrics.reset()
        for batch, is_real in self._batches:
            if is_interrupted():
                return None
            watchdog.arrive()
            sums, outputs = self._sums_of(batch, is_real)
            flat = tf.nest.flatten(sums)
            totals = [a + b for a, b in zip(totals, flat, strict=True)] if totals else flat
            if self._metrics:
                self._metrics.update(outputs, batch, is_real)
        watchdog.arrive()
        # Sums, since ranks hold different numbers of real examples and a mean of means would be off.
        merged = self._cluster.sum(np.concatenate([np.ravel(total) for total in totals]))
        pieces = np.split(merged, np.cumsum([total.shape.num_elements() for total in totals])[:-1])
        examples, terms = tf.nest.pack_sequence_as(
            sums, [p.reshape(t.shape) for p, t in zip(pieces, totals, strict=True)]
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            means = {
                name: sum(total / count for total, count in terms[name]) for name in sorted(terms, key="loss".__ne__)
            }
        means = {name: float(mean) if np.ndim(mean) == 0 else mean for name, mean in means.items()}
        means |= self._metrics.results() if self._metrics else {}
        return means | self._task.summarize(means) | {"examples": round(float(examples))}

    def _sums(self, batch: Batch, is_real: tf.Tensor) -> tuple[Any, Any]:
        outputs = self._model(to_model_input(batch.inputs, self._normalize), training=False)
        terms = {
            name: [_sums_of_real(each, is_real, is_table=is_table) for each in weighted]
            for name, (weighted, is_table) in self._task.scores(outputs, batch.targets, batch.weights).items()
        }
        return (tf.reduce_sum(tf.cast(is_real, tf.float64)), terms), outputs if self._metrics else ()


def _sums_of_real(weighted: Weighted, is_real: tf.Tensor, *, is_table: bool) -> tuple[tf.Tensor, tf.Tensor]:
    values = tf.cast(weighted.values, tf.float32)
    weights = aligned(times(weighted.weights, is_real), values)
    if is_table:
        sums = tf.reduce_sum(tf.where(weights != 0, values, 0.0) * weights, axis=0), tf.reduce_sum(weights)
    else:
        sums = Weighted(values, weights).sums()
    return tf.cast(sums[0], tf.float64), tf.cast(sums[1], tf.float64)


@contextlib.contextmanager
def averaged_weights(optimizers: Sequence[DistributedOptimizer]) -> Iterator[None]:
    """Puts the moving averages, if any are kept, in the place of their variables for a while."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            for variable, average in optimizer.averages():
                stack.callback(variable.assign, tf_variable(variable).read_value())
                variable.assign(optimizer.whole(average))
        yield
