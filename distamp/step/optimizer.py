"""The optimizer that users hold. It keeps the state of all updates, and makes the ranks equal before the first."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from distamp.cluster import replicas
from distamp.cluster.launch import init
from distamp.cluster.launcher import is_elastic, launched_as
from distamp.errors import DistampError
from distamp.internals import graphs
from distamp.internals import optimizers as stock
from distamp.internals.kernels import use_fused_kernel
from distamp.internals.layers import Variable, all_layers, find_owners, name_of, unique, variables_of
from distamp.internals.randomness import set_rank_of_draws
from distamp.scaling import Plan
from distamp.step import context, precision
from distamp.step.averages import AveragedStatistics
from distamp.step.logs import HOLDS_NAN
from distamp.step.loss_scale import LossScale, counter
from distamp.step.own_loop import OwnLoop
from distamp.step.schedules import Schedule
from distamp.step.shards import Shards
from distamp.step.update import Update

MOST_FUTILE_SKIPS = 20
MOST_WASTED_SHARE = 0.25  # of a schedule's length, that may follow it at a rate of 0


@dataclasses.dataclass
class _Unsaved:
    """Keras would save whatever it finds in an optimizer's lists and dicts."""

    slots: stock.Slots = dataclasses.field(default_factory=dict)
    statistics: AveragedStatistics = dataclasses.field(default_factory=AveragedStatistics)
    kept_gradients: list[tuple[Variable, tf.Variable]] = dataclasses.field(default_factory=list)
    shards: Shards | None = None
    checks: list[weakref.WeakMethod[Callable[[], None]]] = dataclasses.field(default_factory=list)


@keras.saving.register_keras_serializable("distamp")
class DistributedOptimizer(keras.optimizers.LossScaleOptimizer):
    """Wraps any Keras optimizer so that all ranks make the same update, from their averaged gradients.

    An update whose gradients are not finite on any rank is skipped on all. The wrapped optimizer's
    clipping, weight decay and EMA act on the average.

    It is a LossScaleOptimizer only so that `model.compile` does not wrap it in one, whose branch around
    the allreduce would hang the job as soon as one rank overflowed.

    Args:
        loss_scale: "dynamic", a number, None for no scaling, or "auto": dynamic wherever fp16 is used.
        wire: the type that gradients travel in: "fp16", "fp32", or "auto": fp16 if the model computes in it.
        accumulate: the number of micro-batches in one update. By default that of the plan that its rate is from.
    """

    def __init__(
        self,
        inner_optimizer: keras.Optimizer,
        loss_scale: str | float | None = "auto",
        wire: str = "auto",
        accumulate: int | None = None,
        name: str | None = None,
    ) -> None:
        _check_arguments(inner_optimizer, loss_scale, wire, accumulate)
        # Keras's own two settings would act on each rank alone, so they move out to here.
        if loss_scale == "auto" and inner_optimizer.loss_scale_factor:
            loss_scale = inner_optimizer.loss_scale_factor
        accumulate = _accumulation_of(stock.parts_of(inner_optimizer) or [inner_optimizer], accumulate)
        for part in [inner_optimizer, *stock.parts_of(inner_optimizer)]:
            part.gradient_accumulation_steps = None
        super().__init__(inner_optimizer, name=name)
        if isinstance(inner_optimizer, keras.optimizers.MultiOptimizer):
            stock.apply_parts_by(inner_optimizer, self.iterations)
        if (of_run := context.active.precision) and loss_scale == wire == "auto":
            loss_scale, wire = of_run.loss_scale, of_run.wire
        if context.active.config:
            context.active.optimizers.append(self)
        self.accumulate = accumulate
        self.skipped_steps = counter("skipped_steps")
        self.wire = ""  # settled at first use, when the model's type is known
        self.own_loop: OwnLoop | None = None
        # Under `fit`, while a model's own `train_step` runs: the size of its batch relative to a full one.
        self.batch_weight: Callable[[], tf.Tensor] | None = None
        self._loss_scale_setting, self._wire_setting = loss_scale, wire
        self._scale = LossScale()
        self.loss_scale_variables = self._scale.variables  # as an attribute, tf.train.Checkpoint finds them
        self._unsaved = _Unsaved()
        if (config := context.active.config) and config.optimizer.shard:
            if is_elastic():
                raise DistampError(
                    "optimizer.shard: an elastic job would lose a worker's shard with the worker; turn it off, or "
                    "launch a fixed number of ranks, which can resume this run on any other number"
                )
            self._unsaved.shards = Shards(init(), inner_optimizer) if init().size > 1 else None
        self._loss_is_scaled = False
        self.builds_alone = False  # whether `build` leaves the other ranks out, as when one rank loads a file

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_scale_factor" and hasattr(self, "accumulate"):  # which is how a LossScaleOptimizer starts
            raise DistampError(
                "DistributedOptimizer scales the loss itself, and the job would hang inside a LossScaleOptimizer; "
                "remove that, or pass loss_scale= to DistributedOptimizer"
            )
        super().__setattr__(name, value)

    @property
    def iterations(self) -> keras.Variable:
        """The updates so far, skipped ones included."""
        return stock.own_iterations(self)

    @property
    def loss_scale(self) -> keras.Variable:
        return self._scale.value

    @property
    def learning_rate(self) -> tf.Tensor | keras.Variable:
        """A schedule follows all steps, whereas the wrapped optimizer's count leaves out the skipped ones."""
        parts = stock.parts_of(self.inner_optimizer)
        if not parts:
            return tf.constant(0.0)
        rate = stock.rate_setting(parts[-1])  # of a MultiOptimizer's map, that is the default
        is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
        return rate(self.iterations.value.read_value()) if is_schedule else parts[-1].learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if isinstance(self.inner_optimizer, keras.optimizers.MultiOptimizer):
            raise DistampError("a MultiOptimizer has no one learning rate to set; give each of its parts a schedule")
        self.inner_optimizer.learning_rate = value

    @property
    def variables(self) -> list[keras.Variable]:
        averages = [average for _, average in self.statistics.pairs]
        return [self.iterations, self.skipped_steps, *self._scale.variables, *self.inner_optimizer.variables, *averages]

    @property
    def statistics(self) -> AveragedStatistics:
        return self._unsaved.statistics

    @property
    def shards(self) -> Shards | None:
        return self._unsaved.shards

    def is_sharded(self, variable: Variable) -> bool:
        return self.shards is not None and id(variable) in self.shards.places

    def whole(self, variable: keras.Variable) -> tf.Tensor:
        """The value of one of its variables. If that is sharded, all ranks must ask."""
        return self.shards.gather(variable) if self.shards and self.is_sharded(variable) else variable.value

    @property
    def kept_gradients(self) -> list[tuple[Variable, tf.Variable]]:
        return self._unsaved.kept_gradients

    def averages(self) -> list[tuple[Variable, keras.Variable]]:
        """Each variable with its moving average, if it keeps one. Before the first applied update there is none."""
        inner = self.inner_optimizer
        averages = stock.moving_averages(inner)
        return [*averages, *self.statistics.pairs] if averages and inner.iterations.numpy() else []

    def finalize_variable_values(self, var_list: Any) -> None:
        for variable, average in self.averages():
            variable.assign(self.whole(average))

    def set_weights(self, weights: Sequence[Any]) -> None:
        for variable, value in zip(self.variables, weights, strict=True):
            variable.assign(value)

    def load_own_variables(self, store: Any) -> None:
        averages = {str(len(self.variables) - 1 - i): v.numpy() for i, (v, _) in enumerate(self.statistics.pairs[::-1])}
        stored = {key: store[key] for key in store.keys()}  # noqa: SIM118
        # A file from before the statistics were averaged starts them at the live ones.
        super().load_own_variables(averages | stored if len(stored) + len(averages) == len(self.variables) else stored)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        if not (parts := stock.parts_of(self.inner_optimizer)):
            raise DistampError("this MultiOptimizer has no parts yet; call exclude_from_weight_decay on each of them")
        for part in parts:
            part.exclude_from_weight_decay(var_list, var_names)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """The loss to take gradients of."""
        if not self.wire:
            self._settle_precision(precision.policy_is_fp16())
        self._loss_is_scaled = True
        return tf.cast(loss, tf.float32) * self.loss_scale.value

    def build(self, variables: Sequence[Variable]) -> None:
        """Makes the slots, and gives every rank the weights of rank 0."""
        with graphs.outside_the_trace():
            models = find_owners(variables)
            self.add_variables(variables, models)
            if not self.builds_alone:
                self._make_equal(models)

    def add_variables(self, variables: Sequence[Variable], models: Sequence[Any]) -> None:
        """Makes slots for those that have none yet, on this rank alone unless it is sharded."""
        for variable in variables:
            if tf.as_dtype(variable.dtype) != tf.float32:
                raise DistampError(
                    f"{name_of(variable)} is {tf.as_dtype(variable.dtype).name}, but master "
                    "weights must be float32; use a mixed policy, such as mixed_float16"
                )
        inner, layers = self.inner_optimizer, all_layers(models)
        computes_in_fp16 = any(layer.compute_dtype == "float16" for layer in layers)
        if not self.wire:
            self._settle_precision(computes_in_fp16 if layers else precision.policy_is_fp16())
        elif computes_in_fp16 and self._loss_scale_setting == "auto" and self._scale.ceiling == 1:
            raise DistampError(
                "some layers compute in fp16, though the global policy does not; "
                'say so with DistributedOptimizer(..., loss_scale="dynamic")'
            )
        new = [variable for variable in variables if stock.index_in(inner, variable) is None]
        if new or not self.built:
            trained = [*stock.trained_by(inner), *new]
            self._unsaved.slots = self.shards.build_for(trained) if self.shards else stock.build_for(inner, trained)
            keras.Optimizer.build(self, stock.trained_by(inner))
            self._adopt(stock.parts_of(inner))
        if averaging := [part for part in stock.parts_of(inner) if part.use_ema]:
            inner.ema_momentum = averaging[-1].ema_momentum  # which the statistics are averaged with
            self.statistics.add(layers)

    def join(self, models: Sequence[Any], variables: Sequence[Variable], accumulate: int) -> Update:
        """Makes the ranks equal in all but their random draws, and returns the update that keeps them so."""
        self.add_variables(variables, models)
        self._make_equal(models)
        return Update(init(), self, variables, accumulate)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None) -> None:
        """Takes the gradients of `scale_loss(loss)` for one micro-batch, in a loop that is not distamp's."""
        if graphs.is_under_xla():
            raise DistampError(
                "XLA cannot compile Horovod's allreduce; pass jit_compile=False, or replace your step with "
                "distamp.TrainStep(model, optimizer, loss_function), which compiles around it"
            )
        known = stock.trained_by(self)
        variables = list(known if trainable_variables is None else trainable_variables)
        if self.own_loop is None or any(stock.index_in(self, variable) is None for variable in variables):
            with graphs.outside_the_trace():
                new = [variable for variable in variables if stock.index_in(self, variable) is None]
                self.own_loop = OwnLoop(self, [*known, *new], has_host=self.batch_weight is not None)
        if self._scale.ceiling != 1 and not self._loss_is_scaled:
            raise DistampError("the loss was not scaled; take the gradients of optimizer.scale_loss(loss)")
        self.own_loop.apply(grads, variables, self.batch_weight() if self.batch_weight else 1.0)

    def with_slots(self, variable: Variable) -> list[Variable]:
        return [variable, *self._unsaved.slots.get(id(variable), [])]

    def count_update(self, finite: tf.Tensor, *, has_statistics: bool) -> None:
        if has_statistics:
            self.statistics.update(self.inner_optimizer, finite)
        self._scale.update(finite)
        self.iterations.value.assign_add(1, read_value=False)
        self.skipped_steps.value.assign_add(tf.cast(~finite, tf.int64), read_value=False)

    def keep_gradients(self) -> list[tuple[Variable, tf.Variable]]:
        """Each variable with a copy of its last averaged, unscaled gradient. Ask before the first update."""
        if not self.kept_gradients:
            self.kept_gradients.extend(
                (v, tf.Variable(tf.zeros(v.shape), trainable=False)) for v in stock.trained_by(self)
            )
        return self.kept_gradients

    def on_progress_check(self, check: Callable[[], None]) -> None:
        self._unsaved.checks.append(weakref.WeakMethod(check))

    def require_progress(self) -> None:
        """Raises if updates are being lost for good. It reads from the device, so call it at intervals."""
        for check in filter(None, [reference() for reference in self._unsaved.checks]):
            check()
        skips, updates = int(self._scale.futile_skips.numpy()), int(self.iterations.numpy())
        # Where the step is not distamp's and has not seen the batches, the data is searched.
        is_losing = self.own_loop and self.skipped_steps.numpy() > 1 and self.loss_scale.numpy() <= self._scale.floor
        if is_losing and (shard := context.active.last_read()) and shard.bad_example:
            raise DistampError(f"{shard.bad_example} {HOLDS_NAN}")
        if skips >= MOST_FUTILE_SKIPS:
            raise DistampError(
                f"the loss or its gradients were NaN or inf in each of the last {skips} steps, up to step "
                f"{updates}, at loss scale {float(self.loss_scale.numpy()):g}; "
                "look for NaN in the data, or lower the learning rate or a fixed loss scale"
            )
        for schedule in map(stock.rate_setting, stock.parts_of(self.inner_optimizer)):
            wasted = schedule.updates_wasted(updates) if isinstance(schedule, Schedule) else 0
            if wasted and wasted > max(MOST_WASTED_SHARE * schedule.steps, MOST_FUTILE_SKIPS):
                raise DistampError(
                    f"the last {wasted} updates had a learning rate of 0, since the plan ends after {schedule.steps}; "
                    "give the plan the duration that you train for, and each optimizer one update a step"
                )

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "inner_optimizer": keras.saving.serialize_keras_object(self.inner_optimizer),
            "loss_scale": self._loss_scale_setting,
            "wire": self._wire_setting,
            "accumulate": self.accumulate,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        optimizer: Self = super().from_config(dict(config), custom_objects)
        optimizer.builds_alone = True
        return optimizer

    def _adopt(self, parts: Sequence[keras.Optimizer]) -> None:
        for part in parts:
            use_fused_kernel(part)
            if part is not self.inner_optimizer:  # a MultiOptimizer's function may have named it only now
                if part.gradient_accumulation_steps:
                    raise DistampError(
                        f"{part.name} accumulates alone; pass accumulate= to DistributedOptimizer instead"
                    )
                _follow_plan(part, None if context.active.config else self.accumulate)

    def _make_equal(self, models: Sequence[Any]) -> None:
        cluster, weights = init(), [weight for model in models for weight in variables_of(model)]
        state = [variable for variable in self.variables if not self.is_sharded(variable)]
        replicas.make_equal(cluster, unique([*stock.trained_by(self), *weights, *state]))
        set_rank_of_draws(cluster.rank)

    def _settle_precision(self, computes_in_fp16: bool) -> None:
        self.wire, loss_scale = precision.settle(
            self._wire_setting,
            self._loss_scale_setting,
            computes_in_fp16=computes_in_fp16,
            ranks=launched_as().size,
        )
        with graphs.outside_the_trace():
            self._scale.start(loss_scale)


def _accumulation_of(parts: Sequence[keras.Optimizer], asked: int | None) -> int:
    counts = {_follow_plan(part, asked or part.gradient_accumulation_steps) for part in parts}
    if len(counts) > 1:
        raise DistampError(f"the MultiOptimizer's parts accumulate {sorted(counts)} batches; pass one accumulate= here")
    return counts.pop()


def _follow_plan(optimizer: keras.Optimizer, accumulate: int | None) -> int:
    """Returns the micro-batches in an update, and settles the scaling that the optimizer's plan has left open."""
    plan, rate = context.active.plan, stock.rate_setting(optimizer)
    if context.active.config:
        if plan and accumulate not in (None, plan.accumulate):
            raise DistampError("in a run the plan decides the accumulation; set batch.accumulate in the config instead")
        return 1  # since each batch of a run is a whole update
    if isinstance(rate, Schedule):
        plan = rate.plan
    elif not (plan and _peak_of(rate) == np.float32(plan.learning_rate)):
        plan = None
    if plan is None:
        return accumulate or 1
    if plan.scaling == "auto" and not isinstance(optimizer, keras.optimizers.SGD):
        _scale_by_the_root(plan, rate, optimizer)
    if plan.accumulate > 1 and accumulate not in (None, plan.accumulate):
        raise DistampError(f"the plan's rate is for accumulate={plan.accumulate}, not {accumulate}; leave it out here")
    return accumulate or plan.accumulate


def _peak_of(rate: Any) -> np.float32:
    if isinstance(rate, keras.Variable):
        return np.float32(rate.numpy())
    return np.float32(getattr(rate, "warmup_target", None) or getattr(rate, "initial_learning_rate", math.nan))


def _scale_by_the_root(plan: Plan, rate: Any, optimizer: keras.Optimizer) -> None:
    root = dataclasses.replace(plan, scaling="sqrt").learning_rate
    if isinstance(rate, Schedule):
        rate.peak = root
    elif root != plan.learning_rate:
        raise DistampError(
            f"the plan has scaled the rate linearly, but {type(optimizer).__name__}'s grows with the root of the "
            'batch; pass scaling="sqrt" to distamp.plan, or scaling="linear" if that is what you want'
        )


def _check_arguments(optimizer: object, loss_scale: object, wire: object, accumulate: object) -> None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise DistampError("DistributedOptimizer scales the loss itself; give it optimizer.inner_optimizer")
    if not isinstance(optimizer, keras.Optimizer):
        raise DistampError(f"DistributedOptimizer wraps a Keras 3 optimizer, not {optimizer!r}")
    is_scale = isinstance(loss_scale, int | float) and 0 < loss_scale < math.inf
    if not is_scale and loss_scale not in ("auto", "dynamic", None):
        raise DistampError(f'loss_scale should be "auto", "dynamic", None or a positive number, not {loss_scale!r}')
    if wire not in ("auto", "fp16", "fp32"):
        raise DistampError(f'wire should be "auto", "fp16" or "fp32", not {wire!r}')
    if accumulate is not None and not (isinstance(accumulate, int) and accumulate >= 1):
        raise DistampError(f"accumulate should be a whole number from 1, not {accumulate!r}")
