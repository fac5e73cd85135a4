"""`distamp.compile`: puts the template's step under Keras's own `fit`."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from distamp.cluster import replicas
from distamp.cluster.launch import init
from distamp.cluster.votes import Votes
from distamp.errors import DistampError
from distamp.library.sharding import is_shard
from distamp.optim.distributed import DistributedOptimizer
from distamp.training.step import TrainStep

CHECK_EVERY = 100  # updates between looks at whether they are all being skipped
_TOPICS = ("out_of_data",)
Logs = dict[str, Any]


def compile(model: keras.Model, optimizer: Any, **options: Any) -> None:
    """Like `model.compile(optimizer, **options)`, but `fit` then trains on all ranks as one.

    Logs are those of all ranks' examples, so callbacks decide alike everywhere.
    """
    if type(model).train_step is not keras.Model.train_step:
        raise DistampError(
            f"distamp.compile would replace {type(model).__name__}.train_step; override compute_loss instead, "
            "or use model.compile(distamp.DistributedOptimizer(...), jit_compile=False)"
        )
    if not isinstance(optimizer, DistributedOptimizer):
        optimizer = DistributedOptimizer(keras.optimizers.get(optimizer))
    model.compile(optimizer, **options)
    _DistributedFit(model).install()


class _DistributedFit:
    """Stands in for a few methods of one model, until that is compiled again."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._stock = type(model)
        self._cluster = init()
        self._votes = Votes(self._cluster, _TOPICS)
        self._step: TrainStep | None = None
        self._updates = 0
        self._ranks_are_equal = False
        self._evaluation: str | None = None  # "shared" or "local", while one runs
        self._methods = {
            "compile": self._compile,
            "fit": self._fit,
            "evaluate": self._evaluate,
            "make_train_function": self._make_train_function,
            "_get_metrics_result_or_logs": self._end_of_pass,
        }

    def install(self) -> None:
        vars(self._model).update(self._methods)

    def _compile(self, *arguments: Any, **options: Any) -> None:
        for name in self._methods:
            del vars(self._model)[name]
        self._model.compile(*arguments, **options)

    def _fit(self, *arguments: Any, **options: Any) -> Any:
        self._ranks_are_equal = False  # weights may have been loaded since, perhaps on rank 0 alone
        call = inspect.signature(self._stock.fit).bind(self._model, *arguments, **options)
        if self._cluster.rank > 0:
            call.arguments["verbose"] = 0
        if is_shard(call.arguments.get("x")):
            call.arguments["shuffle"] = False  # or Keras warns that it cannot shuffle what `shard` has
        return self._stock.fit(*call.args, **call.kwargs)

    def _evaluate(self, *arguments: Any, **options: Any) -> Any:
        call = inspect.signature(self._stock.evaluate).bind(self._model, *arguments, **options)
        # Other data is evaluated by this rank alone, so `if rank == 0: model.evaluate(x, y)` cannot hang.
        is_shared = options.get("_use_cached_eval_dataset") or is_shard(call.arguments.get("x"))
        if is_shared and self._cluster.rank > 0:
            call.arguments["verbose"] = 0
        self._evaluation = "shared" if is_shared else "local"
        try:
            return self._stock.evaluate(*call.args, **call.kwargs)
        finally:
            self._evaluation = None

    def _make_train_function(self, force: bool = False) -> None:
        self._model.train_function = self._train

    def _train(self, iterator: Iterator[Any]) -> Logs:
        for batch in itertools.chain([next(iterator)], itertools.islice(iterator, self._model.steps_per_execution - 1)):
            if not isinstance(iterator, tf.data.Iterator):  # from train_on_batch
                batch = tf.nest.map_structure(lambda x: x if x is None else tf.convert_to_tensor(x), batch)
            step = self._step_for(batch)
            if step(batch):
                self._updates += 1
                if self._updates % CHECK_EVERY == 0:
                    self._model.optimizer.require_progress()
        return step.reported

    def _step_for(self, batch: Any) -> TrainStep:
        model = self._model
        if self._step is None:
            model._symbolic_build(data_batch=_without_optionals(batch))  # the model's and the metrics' variables
            self._step = TrainStep(
                model,
                model.optimizer,
                self._loss,
                xla=model.jit_compile,
                eager=model.run_eagerly,
                summed=model.metrics_variables,
                topics=_TOPICS,
                report=model.get_metrics_result,
            )
        elif not self._ranks_are_equal:
            replicas.make_equal(self._cluster, self._replicated())
        self._ranks_are_equal = True
        return self._step

    def _loss(self, batch: Any) -> tf.Tensor:
        model = self._model
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(_without_optionals(batch))
        outputs = model(x, training=True) if model._call_has_training_arg else model(x)
        loss = model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=sample_weight, training=True)
        examples = tf.shape(next(part for part in tf.nest.flatten(x) if part is not None))[0]
        model._loss_tracker.update_state(loss, sample_weight=examples)
        model.compute_metrics(x, y, outputs, sample_weight=sample_weight)
        return loss

    def _end_of_pass(self, logs: Logs) -> Logs:
        """Keras calls this after an epoch's last batch, and after an evaluation's."""
        if self._evaluation == "shared":
            for variable in self._model.metrics_variables:
                variable.assign(self._cluster.sum(variable.numpy()).astype(variable.dtype))
        elif self._evaluation is None:
            self._end_epoch()
        return self._stock._get_metrics_result_or_logs(self._model, logs)

    def _end_epoch(self) -> None:
        # A rank that has more batches meets this vote in its next update, and would then wait for ever.
        if self._votes.hold(_TOPICS)["out_of_data"] < self._cluster.size:
            raise DistampError(
                "this rank has ended its epoch while others have not; all need the same number of batches, "
                "which distamp.shard gives them, and a callback must stop all of them or none"
            )
        if self._step:
            self._step.flush()
        optimizer = self._model.optimizer
        optimizer.require_progress()
        replicas.require_equal(self._cluster, self._model.weights, int(optimizer.iterations.numpy()))

    def _replicated(self) -> list[keras.Variable]:
        return [*self._model.weights, *self._model.optimizer.variables]


def _without_optionals(batch: Any) -> Any:
    """Keras's data adapters turn None into an empty Optional."""
    return tf.nest.map_structure(lambda x: None if isinstance(x, tf.experimental.Optional) else x, batch)
