"""The optimizer that users hold: it settles the precision, joins the ranks, and hands over to `Update`."""

import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from distamp.cluster import replicas
from distamp.cluster.collectives import HOST
from distamp.cluster.launch import init
from distamp.errors import DistampError
from distamp.optim import inspection
from distamp.optim.forward_state import ForwardState
from distamp.optim.kernels import use_fused_kernel
from distamp.optim.update import Gradients, Update, learning_rate_at
from distamp.precision.loss_scale import LossScale, counter
from distamp.precision.modes import wire_for

MOST_FUTILE_SKIPS = 20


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
        accumulate: the number of micro-batches in one update.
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
        accumulate = accumulate or inner_optimizer.gradient_accumulation_steps or 1
        inner_optimizer.gradient_accumulation_steps = None
        super().__init__(inner_optimizer, name=name)
        use_fused_kernel(inner_optimizer)
        self.accumulate = accumulate
        self.skipped_steps = counter("skipped_steps")
        self._loss_scale_setting, self._wire_setting = loss_scale, wire
        self._scale = LossScale()
        self.loss_scale_variables = self._scale.variables  # as an attribute, tf.train.Checkpoint finds them
        self._wire: str | None = None  # settled at first use, when the model's type is known
        self._update: Update | None = None
        self._loss_is_scaled = False
        self._is_being_loaded = False
        self._kept: list[tuple[keras.Variable, tf.Variable]]
        object.__setattr__(self, "_kept", [])  # out of Keras's sight, which would save them

    @property
    def iterations(self) -> keras.Variable:
        """The updates so far, skipped ones included."""
        return self._iterations

    @property
    def loss_scale(self) -> keras.Variable:
        return self._scale.value

    @property
    def learning_rate(self) -> tf.Tensor | keras.Variable:
        return learning_rate_at(self.inner_optimizer, self.iterations)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value

    @property
    def variables(self) -> list[keras.Variable]:
        return [self.iterations, self.skipped_steps, *self._scale.variables, *self.inner_optimizer.variables]

    def set_weights(self, weights: Sequence[Any]) -> None:
        for variable, value in zip(self.variables, weights, strict=True):
            variable.assign(value)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """The loss to take gradients of."""
        if self._wire is None:
            self._settle_precision(_policy_is_fp16())
        self._loss_is_scaled = True
        return tf.cast(loss, tf.float32) * self.loss_scale.value

    def build(self, variables: Sequence[keras.Variable]) -> None:
        """Makes the slots, and gives every rank the weights of rank 0."""
        with tf.init_scope():
            owners = inspection.find_owners(variables)
            self._build(variables, owners)
            if not self._is_being_loaded:  # one rank alone may load a saved model
                replicas.make_equal(init(), self._replicated(owners))

    def join(
        self,
        models: Sequence[keras.Layer],
        variables: Sequence[keras.Variable],
        *,
        averaged: Sequence[keras.Variable] = (),
        summed: Sequence[keras.Variable] = (),
    ) -> Update:
        """Makes the ranks equal in all but their random streams, and returns the update that keeps them so.

        `averaged` and `summed` are further variables that a forward pass adds to.
        """
        cluster, layers = init(), inspection.all_layers(models)
        self._build(variables, models)
        replicas.make_equal(cluster, self._replicated(models))
        inspection.separate_random_streams(inspection.random_states(layers), cluster.rank)
        assert self._wire is not None
        return Update(
            cluster,
            self.inner_optimizer,
            variables,
            ForwardState([*inspection.moving_statistics(layers), *averaged], summed, cluster.size),
            loss_scale=self._scale,
            steps=self.iterations,
            skipped_steps=self.skipped_steps,
            wire=self._wire,
            accumulate=self.accumulate,
            kept=self._kept,
        )

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[keras.Variable] | None = None) -> None:
        """Takes the gradients of `scale_loss(loss)` for one micro-batch, in a loop that is not distamp's."""
        if tf.__internal__.get_enclosing_xla_context() is not None:
            raise DistampError(
                "XLA cannot compile Horovod's allreduce; replace model.compile(optimizer, ...) with "
                "distamp.compile(model, optimizer, ...), which compiles around it, or pass jit_compile=False"
            )
        variables = list(self._trainable_variables if trainable_variables is None else trainable_variables)
        if self._update is None:
            with tf.init_scope():
                self._update = self._join_foreign_loop(list(self._trainable_variables) or variables)
        update = self._update
        if self._scale.ceiling != 1 and not self._loss_is_scaled:
            raise DistampError("the loss was not scaled; take the gradients of optimizer.scale_loss(loss)")
        self._check_variables_are_known(variables)
        gradients = index_gradients(grads, [self._get_variable_index(variable) for variable in variables])

        def finish(buckets: list[tf.Tensor]) -> None:
            update.receive(update.exchange(buckets), branchless=init().on_gpu)

        if self.accumulate == 1:
            finish(update.send(gradients, 1.0))
            return
        update.hold(gradients, 1.0)
        # The count is the same on all ranks, so all take the same branch. On the host, no GPU waits for it.
        with tf.device(HOST):
            is_complete = self._calls.assign_add(1) % self.accumulate == 0
        tf.cond(is_complete, lambda: finish(update.send_held()), lambda: None)

    def keep_gradients(self) -> list[tuple[keras.Variable, tf.Variable]]:
        """Each variable with a copy of its last averaged, unscaled gradient. Ask before the first update."""
        if not self._kept:
            self._kept.extend((v, tf.Variable(tf.zeros(v.shape), trainable=False)) for v in self._trainable_variables)
        return self._kept

    def require_progress(self) -> None:
        """Raises if updates are being skipped for good. It reads from the device, so call it at intervals."""
        skips = int(self._scale.futile_skips.numpy())
        if skips >= MOST_FUTILE_SKIPS:
            raise DistampError(
                f"the loss or its gradients were NaN or inf in each of the last {skips} steps, up to step "
                f"{int(self.iterations.numpy())}, at loss scale {float(self.loss_scale.numpy()):g}; "
                "look for NaN in the data, or lower the learning rate or a fixed loss scale"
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
        optimizer._is_being_loaded = True
        return optimizer

    def _replicated(self, models: Sequence[keras.Layer]) -> list[keras.Variable]:
        weights = [weight for model in models for weight in model.weights]
        return inspection.unique([*self._trainable_variables, *weights, *self.variables])

    def _build(self, variables: Sequence[keras.Variable], models: Sequence[keras.Layer]) -> None:
        for variable in variables:
            if tf.as_dtype(variable.dtype) != tf.float32:
                raise DistampError(
                    f"{getattr(variable, 'path', variable.name)} is {tf.as_dtype(variable.dtype).name}, but master "
                    "weights must be float32; use a mixed policy, such as mixed_float16"
                )
        computes_in_fp16 = inspection.computes_in_fp16(inspection.all_layers(models))
        if self._wire is None:
            self._settle_precision(computes_in_fp16 if models else _policy_is_fp16())
        elif computes_in_fp16 and self._loss_scale_setting == "auto" and self._scale.ceiling == 1:
            raise DistampError(
                "some layers compute in fp16, though the global policy does not; "
                'say so with DistributedOptimizer(..., loss_scale="dynamic")'
            )
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
        if not self.built:
            keras.Optimizer.build(self, list(variables))

    def _settle_precision(self, computes_in_fp16: bool) -> None:
        self._wire = wire_for(self._wire_setting, computes_in_fp16=computes_in_fp16)
        setting = self._loss_scale_setting
        if setting == "auto":
            setting = "dynamic" if computes_in_fp16 or self._wire == "fp16" else None
        with tf.init_scope():
            self._scale.start(setting)

    def _join_foreign_loop(self, variables: Sequence[keras.Variable]) -> Update:
        owners = inspection.find_owners(variables)
        layers = inspection.all_layers(owners)
        computes_in_fp16 = inspection.computes_in_fp16(layers)
        for layer in (
            layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        ):
            if layer.synchronized and init().size > 1:
                cause = f"{layer.name} has synchronized=True, which Keras alone ignores"
            elif computes_in_fp16:
                cause = f"an fp16 overflow reaches the statistics of {layer.name} before the optimizer sees it"
            else:
                continue
            raise DistampError(
                f"{cause}; replace model.compile(optimizer, ...) with distamp.compile(model, optimizer, ...), "
                "or your own step with distamp.TrainStep(model, optimizer, loss_function)"
            )
        with tf.device(HOST):
            self._calls = tf.Variable(0, dtype=tf.int64, trainable=False)
        return self.join(owners, variables)


def index_gradients(gradients: Sequence[Any], indices: Sequence[int]) -> Gradients:
    """Leaves out the missing gradients, and densifies the sparse ones, which adds up their repeated rows."""
    pairs = zip(indices, gradients, strict=True)
    dense = {index: tf.convert_to_tensor(gradient) for index, gradient in pairs if gradient is not None}
    if not dense:
        raise DistampError("no variable has a gradient; the loss must depend on the model's output")
    return dict(sorted(dense.items()))


def _policy_is_fp16() -> bool:
    return keras.config.dtype_policy().compute_dtype == "float16"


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
