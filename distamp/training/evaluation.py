"""Evaluation whose result does not depend on the number of ranks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from distamp.cluster.job import Job
from distamp.training.objective import Objective
from distamp.training.step import TrainStep


class Evaluation:
    def __init__(self, job: Job, objective: Objective, batches: Iterable[Any], step: TrainStep) -> None:
        self._cluster, self._watchdog = job.cluster, job.watchdog
        self._batches = batches
        self._optimizer = step.optimizer.inner_optimizer
        self._sums_of = step.compile(objective.evaluation_sums, xla=step.xla)
        self._summarize: Callable[[Any], dict[str, float]] = getattr(objective.task, "summarize", lambda means: {})

    def __call__(self, interrupted: Callable[[], bool] = bool) -> dict[str, float] | None:
        """Each metric's mean over the test set, and the number of examples in it. None if it was `interrupted`."""
        sums: dict[str, tf.Tensor] = {}
        with averaged_weights(self._optimizer):
            for batch in self._batches:
                if interrupted():
                    return None
                with self._watchdog.doing("evaluation"):
                    sums = {name: value + sums.get(name, 0) for name, value in self._sums_of(batch).items()}
        self._watchdog.arrive()
        # Sums, since ranks hold different numbers of real examples and a mean of means would be off.
        names = sorted(sums, key=lambda name: (name != "loss", name))
        totals = dict(zip(names, self._cluster.sum([sums[name] for name in names]).tolist(), strict=True))
        examples = round(totals.pop("examples"))
        means = {name: total / examples for name, total in totals.items()}
        return means | self._summarize(means) | {"examples": examples}


@contextlib.contextmanager
def averaged_weights(optimizer: keras.Optimizer) -> Iterator[None]:
    """Puts the weights' moving average, if one is kept, in their place for a while."""
    # Before the first applied update the average is all zeros.
    variables = optimizer._trainable_variables if optimizer.use_ema and optimizer.iterations.numpy() else []
    weights = [variable.value.read_value() for variable in variables]
    if variables:
        optimizer.finalize_variable_values(variables)
    try:
        yield
    finally:
        for variable, value in zip(variables, weights, strict=True):
            variable.assign(value)
