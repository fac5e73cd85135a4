"""The built-in optimizers, each as its paper states it. None decays or adapts norms and biases."""

import collections
import inspect
import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from distamp.config import schema
from distamp.config.imports import construct, resolve
from distamp.errors import DistampError
from distamp.internals import kernels
from distamp.internals.layers import find_owners, name_of, tf_variable
from distamp.internals.optimizers import OwnDecay, index_in, moments_of, uses_decay
from distamp.scaling import Plan
from distamp.step import context
from distamp.step.schedules import build_schedule

_NORMS_AND_BIASES = ("bias", "beta", "gamma", "scale")
_ALL_OTHERS = schema.Group(match=".*")


class _SelectiveDecay(OwnDecay):
    """Knows each variable's weight decay and share of the rate. `groups` are those of the config's `optimizer`."""

    def __init__(self, *arguments: Any, groups: Sequence[dict[str, Any]] = (), **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._groups = tuple(map(schema.Group.model_validate, groups))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "groups": [group.model_dump() for group in self._groups]}

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self._group_of = tuple(_first_match(self._groups, variable) for variable in variables)
        for group in self._groups:
            if group not in self._group_of:
                _require_a_use(group, self._groups, variables)
        # By name as well, since attention's biases have two axes.
        self._is_matrix = tuple(len(v.shape) > 1 and v.name not in _NORMS_AND_BIASES for v in variables)

    def is_matrix(self, variable: tf.Variable) -> bool:
        return self._is_matrix[index_in(self, variable) or 0]

    def decay_of(self, variable: tf.Variable) -> float:
        if not (self.is_matrix(variable) and uses_decay(self, variable)):
            return 0.0
        own = self._group_of[index_in(self, variable) or 0].weight_decay
        return (self.weight_decay or 0.0) if own is None else own

    def update_groups(self, gradients: kernels.Tensors, variables: kernels.Variables, rate: tf.Tensor) -> None:
        by_factor = collections.defaultdict(list)
        for gradient, variable in zip(gradients, variables, strict=True):
            by_factor[self._group_of[index_in(self, variable) or 0].lr_factor].append((gradient, variable))
        for factor, pairs in by_factor.items():
            own_gradients, own_variables = map(list, zip(*pairs, strict=True))
            self.update_all(own_gradients, own_variables, rate if factor == 1 else factor * tf.cast(rate, tf.float32))

    def with_decay(self, direction: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
        decay = self.decay_of(variable)
        return direction + decay * variable if decay else direction


def _first_match(groups: Sequence[schema.Group], variable: keras.Variable) -> schema.Group:
    return next((group for group in groups if re.search(group.match, name_of(variable))), _ALL_OTHERS)


def _require_a_use(group: schema.Group, groups: Sequence[schema.Group], trained: kernels.Variables) -> None:
    """A group may be meant for layers that are still frozen."""
    known = [*trained, *(variable for owner in find_owners(trained) for variable in owner.weights)]
    if all(_first_match(groups, variable) is not group for variable in known):
        paths = [name_of(variable) for variable in trained]
        some = paths if len(paths) <= 12 else [*paths[:6], "...", *paths[-6:]]
        raise DistampError(
            f"optimizer.groups: no variable is left for {group.match!r} to match; the paths are {', '.join(some)}"
        )


@keras.saving.register_keras_serializable("distamp")
class SGD(_SelectiveDecay, keras.optimizers.SGD):
    """Momentum with L2 decay. The rate stays out of the buffer, so a warm-up needs no correction
    (Goyal et al. 2017, equation 9)."""

    def update_all(self, gradients: kernels.Tensors, variables: kernels.Variables, rate: tf.Tensor) -> None:
        decayed = [self.with_decay(g, tf_variable(v)) for g, v in zip(gradients, variables, strict=True)]
        kernels.momentum(self, decayed, variables, rate, rate_in_buffer=False)


@keras.saving.register_keras_serializable("distamp")
class LARS(_SelectiveDecay, keras.optimizers.SGD):
    """Momentum whose step for each layer is in proportion to that layer's norm (You et al. 2017)."""

    def __init__(self, learning_rate: Any = 1.0, momentum: float = 0.9, trust: float = 0.001, **kwargs: Any) -> None:
        super().__init__(learning_rate, momentum, **{"name": "LARS", **kwargs})
        self.trust = trust

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        rate = tf.cast(learning_rate, tf.float32)
        if self.is_matrix(variable):
            norm = _norm(variable)
            rate *= _ratio_or_one(self.trust * norm, _norm(gradient) + self.decay_of(variable) * norm)
        kernels.momentum(self, [self.with_decay(gradient, variable)], [variable], rate)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "trust": self.trust}


@keras.saving.register_keras_serializable("distamp")
class AdamW(_SelectiveDecay, keras.optimizers.Adam):
    """Adam with decoupled decay (Loshchilov and Hutter 2019), which is multiplied by the learning rate."""

    def update_all(self, gradients: kernels.Tensors, variables: kernels.Variables, rate: tf.Tensor) -> None:
        for decay in sorted({self.decay_of(variable) for variable in variables} - {0.0}):
            kernels.shrink([variable for variable in variables if self.decay_of(variable) == decay], rate, decay)
        kernels.adam(self, gradients, variables, rate, as_paper=True)


@keras.saving.register_keras_serializable("distamp")
class LAMB(_SelectiveDecay, keras.optimizers.Adam):
    """AdamW whose step for each layer is in proportion to that layer's norm (You et al. 2020)."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        mean, square = moments_of(self, variable)
        mean.assign_add((gradient - mean) * (1 - self.beta_1))
        square.assign_add((tf.square(gradient) - square) * (1 - self.beta_2))
        beta_1_power, beta_2_power = kernels.beta_powers(self)
        adam_step = mean / (1 - beta_1_power) / (tf.sqrt(square / (1 - beta_2_power)) + self.epsilon)
        direction = self.with_decay(adam_step, variable)
        rate = tf.cast(learning_rate, tf.float32)
        if self.is_matrix(variable):
            rate *= _ratio_or_one(_norm(variable), _norm(direction))
        variable.assign_sub(rate * direction)


def _norm(tensor: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(2 * tf.nn.l2_loss(tensor))


def _ratio_or_one(numerator: tf.Tensor, denominator: tf.Tensor) -> tf.Tensor:
    """A layer that starts at zero could otherwise never move."""
    return tf.where((numerator > 0) & (denominator > 0), numerator / denominator, 1.0)


BUILT_INS = {"sgd": SGD, "adamw": AdamW, "lars": LARS, "lamb": LAMB}


def build_optimizer(config: schema.Optimizer, plan: Plan) -> keras.Optimizer:
    """With the plan's learning rate, and in a run with the `schedule` and the `train.ema` of its config."""
    run = context.active.config
    schedule = build_schedule(run.schedule if run else schema.Cosine(name="cosine"), plan)
    options = config.options("lr", "scaling", "clip_norm", "weight_decay", "shard")
    # Only what is asked for, so that the user's own class need not take the rest.
    if config.weight_decay or _decays_unasked(BUILT_INS.get(config.name) or resolve("optimizer", config.name)):
        options["weight_decay"] = config.weight_decay
    if config.clip_norm:
        options["global_clipnorm"] = config.clip_norm
    if run and run.train.ema:
        options |= {"use_ema": True, "ema_momentum": run.train.ema}
    return construct("optimizer", config.name, BUILT_INS, learning_rate=schedule, **options)


def _decays_unasked(kind: Any) -> bool:
    """Whether it, or a class that it passes its keywords on to, has a default decay, as Keras's AdamW does."""
    for each in getattr(kind, "__mro__", [kind])[: -1 if inspect.isclass(kind) else None]:
        parameters = inspect.signature(each).parameters
        if "weight_decay" in parameters:
            return bool(parameters["weight_decay"].default)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return False
