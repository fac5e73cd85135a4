"""Checks what a run is asked to track, and adds what its steps train, so that nothing goes unsaved."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from distamp.errors import DistampError
from distamp.internals.layers import name_of, tf_variable, variables_of
from distamp.internals.optimizers import trained_by
from distamp.step.context import Context
from distamp.step.optimizer import DistributedOptimizer


def add(tracked: dict[str, Any], things: Mapping[str, Any]) -> None:
    for name, thing in things.items():
        has_state = hasattr(thing, "get_state") and hasattr(thing, "set_state")
        if not name.isidentifier() or tracked.get(name, thing) is not thing:
            raise DistampError(f"run.track: {name!r} is taken or no plain word; give each thing a name of its own")
        if isinstance(thing, keras.Optimizer) and not isinstance(thing, DistributedOptimizer):
            raise DistampError(
                f"run.track: {name} would train each rank apart; wrap it in distamp.DistributedOptimizer"
            )
        if not (has_state or hasattr(thing, "variables") or isinstance(thing, keras.Variable | tf.Variable)):
            raise DistampError(
                f"run.track: {name} should be a model, an optimizer, a metric or a variable, or have get_state and "
                f"set_state, not {thing!r:.80}"
            )
        if isinstance(thing, keras.Model) and not thing.built:
            raise DistampError(f"run.track: {name} has no weights yet; call it once first")
        tracked[name] = thing


def complete(context: Context) -> None:
    """Call it just before the loop."""
    tracked = context.tracked
    assert tracked is not None
    for thing in [*(model for step in context.steps for model in step.models), *context.optimizers]:
        is_optimizer = isinstance(thing, DistributedOptimizer)
        if is_optimizer and not thing.built:
            raise DistampError(
                "an optimizer has no step; make its TrainStep, or call its build(variables), before the loop"
            )
        if all(thing is not each for each in tracked.values()) and (
            is_optimizer or _untracked(tracked, variables_of(thing))
        ):
            kind = "optimizer" if is_optimizer else "model" if isinstance(thing, keras.Model) else "variable"
            tracked[next(name for n in range(len(tracked) + 1) if (name := f"{kind}{n or ''}") not in tracked)] = thing
    if not context.optimizers:
        raise DistampError("the run has no distamp.DistributedOptimizer; make one, and its step, before the loop")
    for optimizer in context.optimizers:
        for variable in _untracked(tracked, trained_by(optimizer)):
            raise DistampError(
                f"{name_of(variable)} is trained but would not be saved; name its model in run.track(...)"
            )


def _untracked(tracked: Mapping[str, Any], variables: list[Any]) -> list[Any]:
    known = {id(tf_variable(variable)) for thing in tracked.values() for variable in variables_of(thing)}
    return [variable for variable in variables if id(tf_variable(variable)) not in known]
