"""A hook is any object with some of the methods in `run.loop.EVENTS`."""

from collections.abc import Sequence

from distamp.config.fields import Named
from distamp.config.imports import construct
from distamp.errors import DistampError
from distamp.hooks.console import Console
from distamp.hooks.gradient_range import GradientRange
from distamp.hooks.profiler import Profiler
from distamp.hooks.results import AveragesForResults, Results
from distamp.hooks.tensorboard import TensorBoard
from distamp.hooks.trackers import Mlflow, Wandb
from distamp.run.loop import EVENTS

__all__ = ["AveragesForResults", "Console", "Results", "TensorBoard", "build_hooks"]

BUILT_INS = {"gradient_range": GradientRange, "profiler": Profiler, "mlflow": Mlflow, "wandb": Wandb}


def build_hooks(configs: Sequence[Named]) -> list[object]:
    hooks = [construct(f"hooks.{i}", config.name, BUILT_INS, **config.options()) for i, config in enumerate(configs)]
    for config, hook in zip(configs, hooks, strict=True):
        # A misspelt method would never be called, and nobody would know.
        listens = {name for name in dir(hook) if name.startswith(("on_", "before_", "after_"))}
        unknown = sorted(name for name in listens - set(EVENTS) if callable(getattr(hook, name)))
        if unknown or not listens:
            found = f"has the unknown method {unknown[0]}" if unknown else "has no method to call"
            raise DistampError(f"hooks: {config.name} {found}; a hook may have {', '.join(EVENTS)}")
        if hasattr(hook, "get_state") != hasattr(hook, "set_state"):
            raise DistampError(f"hooks: {config.name} needs both get_state and set_state, or neither")
    return hooks
