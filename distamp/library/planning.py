"""`distamp.plan` and `distamp.schedule`: the template's rescaling, from arguments instead of a config."""

import dataclasses
from typing import Any

from distamp.cluster.launch import init
from distamp.config.loading import Layer, validate
from distamp.scaling import Plan, make_plan
from distamp.step import context


def plan(
    *,
    examples: int,
    learning_rate: float,
    per_rank: int = 64,
    reference_batch: int = 64,
    duration: str = "5 epochs",
    warmup: str = "5%",
    scaling: str = "auto",
    accumulate: int = 1,
    global_batch: int | None = None,
    ranks: int | None = None,
) -> Plan:
    """Rescales a recipe that was written for `reference_batch` to this job, or to one of `ranks` ranks.

    `scaling` is "linear", "sqrt", "none", or "auto": linear for SGD, and the root for the adaptive optimizers.
    """
    config = _validated(
        "distamp.plan",
        data={"name": "synthetic", "examples": examples},
        batch={
            "per_rank": per_rank,
            "accumulate": accumulate,
            "global": global_batch,
            "reference": reference_batch,
        },
        optimizer={"lr": learning_rate, "scaling": scaling},
        train={"duration": duration},
        schedule={"warmup": warmup},
    )
    made = dataclasses.replace(make_plan(config, ranks=ranks or init().size, examples=examples), scaling=scaling)
    if not context.active.config:  # so that an optimizer with this rate gets the plan's accumulation too
        context.active.plan = made
    return made


def schedule(plan: Plan, name: str = "cosine", **options: Any) -> Any:
    """The plan's warm-up and then the named decay, to give a Keras optimizer as its learning rate."""
    from distamp.step.schedules import build_schedule  # `plan` alone needs no TensorFlow

    return build_schedule(_validated("distamp.schedule", schedule={"name": name, **options}).schedule, plan)


def _validated(origin: str, **sections: dict[str, Any]) -> Any:
    return validate([Layer(origin, {"data": {"name": "synthetic"}, **sections})])
