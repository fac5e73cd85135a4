"""The settings that a step or an optimizer takes from its surroundings, so that no call can forget to pass them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distamp.config.schema import Config
from distamp.scaling import Plan

if TYPE_CHECKING:
    from distamp.cluster.flags import Flags
    from distamp.step.precision import Precision


@dataclass
class Context:
    """A program that uses distamp as a library has no config, and at most a plan."""

    config: Config | None = None
    plan: Plan | None = None  # with a config, a step splits each batch into the plan's micro-batches
    precision: "Precision | None" = None
    flags: "Flags | None" = None  # for each update to carry
    tracked: dict[str, Any] | None = None  # all that is saved; a loss may use no other variable
    is_paused: bool = False  # steps do nothing
    last_read: Callable[[], Any] = lambda: None  # the shard that has last begun an epoch, while it lives
    # What has been made in this context, in order.
    steps: list[Any] = field(default_factory=list)
    optimizers: list[Any] = field(default_factory=list)


active = Context()


@contextlib.contextmanager
def activated(context: Context) -> Iterator[None]:
    global active
    outer, active = active, context
    try:
        yield
    finally:
        active = outer
