"""What Keras keeps private about optimizers."""

import collections
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from distamp.internals.layers import Variable

Slots = dict[int, list[keras.Variable]]  # by the id of the variable that they belong to


def trained_by(optimizer: keras.Optimizer) -> list[Variable]:
    return list(optimizer._trainable_variables)


def index_in(optimizer: keras.Optimizer, variable: Variable) -> int | None:
    return optimizer._trainable_variables_indices.get(optimizer._var_key(variable))


def own_iterations(optimizer: keras.Optimizer) -> keras.Variable:
    return optimizer._iterations


def rate_setting(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function that its learning rate comes from."""
    return optimizer._learning_rate


def uses_decay(optimizer: keras.Optimizer, variable: Variable) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def moments_of(optimizer: keras.optimizers.Adam, variable: Variable) -> tuple[tf.Variable, tf.Variable]:
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index].value, optimizer._velocities[index].value


def moving_averages(optimizer: keras.Optimizer) -> list[tuple[Variable, keras.Variable]]:
    """Each trained variable with its EMA, if the optimizer keeps one."""
    if not (optimizer.built and optimizer.use_ema):
        return []
    return list(zip(optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True))


def build_for(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> Slots:
    """Builds it, or builds it again for more variables, keeping its values. The old variables come first."""
    before, was_built = optimizer.variables, optimizer.built
    old_count = len(optimizer._trainable_variables)
    if was_built:
        # Keras makes the count and the rate at construction, and all else in `build`.
        lasting = [v for v in before if v is optimizer._iterations or v is optimizer._learning_rate]
        for variable in before[len(lasting) :]:
            optimizer._untrack_variable(variable)
        optimizer.built = False

    slots: Slots = collections.defaultdict(list)
    add_slot = optimizer.add_variable_from_reference

    def add_and_note(reference_variable: Variable, *arguments: Any, **options: Any) -> keras.Variable:
        slots[id(reference_variable)].append(slot := add_slot(reference_variable, *arguments, **options))
        return slot

    vars(optimizer)["add_variable_from_reference"] = add_and_note
    try:
        optimizer.build(list(variables))
    finally:
        del vars(optimizer)["add_variable_from_reference"]
    if was_built:
        new = {id(slot) for variable in variables[old_count:] for slot in slots[id(variable)]}
        for variable, old in zip([v for v in optimizer.variables if id(v) not in new], before, strict=True):
            variable.assign(old)
        for variable, average in moving_averages(optimizer)[old_count:]:
            average.assign(variable)
    return slots


class OwnDecay(keras.Optimizer):
    """An optimizer that decays weights as part of its update, and may update all variables in one call."""

    def update_all(self, gradients: Sequence[tf.Tensor], variables: Sequence[Variable], rate: tf.Tensor) -> None:
        super()._backend_update_step(gradients, variables, rate)

    def _backend_update_step(self, *arguments: Any) -> None:
        self.update_all(*arguments)

    def _apply_weight_decay(self, variables: Sequence[Variable]) -> None:
        pass
