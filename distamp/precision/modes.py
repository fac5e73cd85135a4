"""Picks the type that layers compute in. Weights stay fp32 in every mode."""

from dataclasses import dataclass

import keras

from distamp.cluster.launch import init
from distamp.config import schema
from distamp.errors import DistampError, suggest

_POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


@dataclass(frozen=True)
class Precision:
    mode: str
    wire: str
    loss_scale: str | float | None

    def __str__(self) -> str:
        return f"{self.mode}, {self.wire} on the wire, loss scale {self.loss_scale or 'off'}"


def set_precision(mode: str = "auto") -> str:
    """Sets the mode of the layers made from here on, and returns it. `auto` is the hardware's fastest."""
    if mode == "auto":
        mode = next(iter(init().fast_modes), "fp32")
    if mode not in _POLICIES:
        raise DistampError(f"{mode!r} is no precision mode; {suggest(mode, ['auto', *_POLICIES])}")
    keras.config.set_dtype_policy(_POLICIES[mode])
    return mode


def configure_precision(config: schema.Precision) -> Precision:
    mode = set_precision(config.mode)
    wire = wire_for(config.wire, computes_in_fp16=mode == "fp16")
    return Precision(mode, wire, config.loss_scale if "fp16" in (mode, wire) else None)


def wire_for(wire: str, *, computes_in_fp16: bool) -> str:
    if wire != "auto":
        return wire
    return "fp16" if computes_in_fp16 else "fp32"  # Horovod cannot send bf16
