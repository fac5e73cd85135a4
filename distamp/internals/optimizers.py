"""What Keras keeps private about optimizers."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from distamp.errors import DistampError
from distamp.internals import graphs
from distamp.internals.layers import Variable

Slots = dict[int, list[keras.Variable]]  # by the id of the variable that they belong to
_ELEMENTWISE = {
    *("SGD", "Adam", "AdamW", "Adamax", "Nadam", "Adadelta", "Adagrad", "RMSprop", "Ftrl", "Lion", "ScheduleFreeAdamW")
}
_SEE_ALL = ("apply", "_backend_apply_gradients", "_backend_update_step", "_clip_gradients")


def trained_by(optimizer: keras.Optimizer) -> list[Variable]:
    return list(optimizer._trainable_variables)


def index_in(optimizer: keras.Optimizer, variable: Variable) -> int | None:
    return optimizer._trainable_variables_indices.get(optimizer._var_key(variable))


def own_iterations(optimizer: keras.Optimizer) -> keras.Variable:
    return optimizer._iterations


def parts_of(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Those that make its updates. A MultiOptimizer that maps by a function has none until it is built."""
    return list(optimizer.optimizers) if isinstance(optimizer, keras.optimizers.MultiOptimizer) else [optimizer]


def apply_parts_by(optimizer: keras.optimizers.MultiOptimizer, steps: keras.Variable) -> None:
    """Makes its parts' schedules follow `steps`, and lets it update only some of its variables, as others can."""

    def apply(gradients: Sequence[tf.Tensor], variables: Sequence[Variable]) -> None:
        for part in optimizer.optimizers:
            pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if index_in(part, v) is not None]
            with contextlib.ExitStack() as stack:
                if isinstance(schedule := part._learning_rate, keras.optimizers.schedules.LearningRateSchedule):
                    stack.callback(setattr, part, "learning_rate", schedule)
                    part.learning_rate = lambda rate=schedule(steps.value.read_value()): rate  # noqa: B008
                part.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])
        optimizer._iterations.assign_add(1)

    vars(optimizer)["apply"] = apply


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
    averaging = [part for part in parts_of(optimizer) if part.built and part.use_ema]
    return [
        pair
        for part in averaging
        for pair in zip(part._trainable_variables, part._model_variables_moving_average, strict=True)
    ]


def build_for(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> Slots:
    """Builds it, or builds it again for more variables, keeping its values. The old variables come first."""
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return _build_parts(optimizer, variables)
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


def _build_parts(optimizer: keras.optimizers.MultiOptimizer, variables: Sequence[Variable]) -> Slots:
    """Its own `build` works only once, and would hide which slots its parts make."""
    owners = [part_for(optimizer, variable) for variable in variables]
    slots: Slots = {}
    for part in optimizer._inner_optimizers:
        part.loss_scale_factor = None
        if own := [variable for variable, owner in zip(variables, owners, strict=True) if owner is part]:
            slots |= build_for(part, own)
    keras.Optimizer.build(optimizer, list(variables))
    return slots


def part_for(optimizer: keras.Optimizer, variable: Variable) -> keras.Optimizer:
    """The one that updates this variable. A MultiOptimizer's map is asked only once."""
    if not isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return optimizer
    parts, owners = optimizer._inner_optimizers, vars(optimizer).setdefault("_var_to_optimizer_idx", {})
    if (key := optimizer._var_key(variable)) not in owners:
        part = optimizer._optimizer_map(variable)
        wrappers = keras.optimizers.LossScaleOptimizer | keras.optimizers.MultiOptimizer
        if not isinstance(part, keras.Optimizer) or isinstance(part, wrappers):
            raise DistampError(f"a MultiOptimizer should map each variable to a plain optimizer, not {part!r:.80}")
        if part not in parts:
            parts.append(part)
        owners[key] = parts.index(part)
    return parts[owners[key]]


def is_elementwise(optimizer: keras.Optimizer) -> bool:
    """Whether it is known to update each element by itself. A subclass may not."""
    return type(optimizer).__name__ in _ELEMENTWISE and _is_known(type(optimizer))


def require_separable(optimizer: keras.Optimizer) -> None:
    """`update_step` sees one variable. Code that sees them all may sum over them, as Prodigy does."""
    for kind in type(optimizer).__mro__:
        if not _is_known(kind) and (found := [name for name in _SEE_ALL if name in vars(kind)]):
            raise DistampError(
                f"optimizer.shard gives each rank some of the variables, but {kind.__name__}.{found[0]} may need all "
                "of them; write the update in update_step, or turn optimizer.shard off"
            )


def _is_known(kind: type) -> bool:
    return kind.__module__.startswith(("keras.", "distamp."))


def can_stand_in_for(variable: Variable) -> bool:
    is_plain = isinstance(variable, keras.Variable) and not variable.overwrite_with_gradient
    return is_plain and len(variable.shape) > 0


@contextlib.contextmanager
def standing_in(variable: keras.Variable, value: tf.Tensor) -> Iterator[None]:
    """Gives the variable another value and shape for a while. In a trace, that takes memory only while it runs."""
    if value.shape.num_elements():
        stand_in = tf.Variable(lambda: value, experimental_enable_variable_lifting=False)
    else:
        with graphs.outside_the_trace():  # and kept with the variable, since a trace does not keep it alive
            stand_in = vars(variable).setdefault("_empty_stand_in", tf.Variable(tf.zeros(value.shape)))
    stand_in._unique_id = variable.value._unique_id  # by which optimizers know it
    own = variable._value, variable._shape
    variable._value, variable._shape = stand_in, tuple(value.shape)
    try:
        yield
    finally:
        variable._value, variable._shape = own


def clipped(
    optimizer: keras.Optimizer, gradients: Sequence[tf.Tensor], variables: Sequence[Variable]
) -> list[tf.Tensor]:
    result = list(gradients)
    for part in parts_of(optimizer):
        own = [i for i, variable in enumerate(variables) if part_for(optimizer, variable) is part]
        own = [i for i in own if not part._overwrite_variable_with_gradient(variables[i])]
        for i, gradient in zip(own, part._clip_gradients([gradients[i] for i in own]) if own else [], strict=True):
            result[i] = gradient
    return result


@contextlib.contextmanager
def without_clipping(optimizer: keras.Optimizer) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for part in parts_of(optimizer):
            vars(part)["_clip_gradients"] = list
            stack.callback(vars(part).pop, "_clip_gradients")
        yield


class OwnDecay(keras.Optimizer):
    """An optimizer that decays weights as part of its update, and may update all variables in one call."""

    def update_all(self, gradients: Sequence[tf.Tensor], variables: Sequence[Variable], rate: tf.Tensor) -> None:
        super()._backend_update_step(gradients, variables, rate)

    def update_groups(self, gradients: Sequence[tf.Tensor], variables: Sequence[Variable], rate: tf.Tensor) -> None:
        self.update_all(gradients, variables, rate)

    def _backend_update_step(self, *arguments: Any) -> None:
        self.update_groups(*arguments)

    def _apply_weight_decay(self, variables: Sequence[Variable]) -> None:
        pass
