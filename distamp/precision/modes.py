"""Picks the type that layers compute in. Weights stay fp32 in every mode."""

from dataclasses import dataclass

import keras
import tensorflow as tf

from distamp.cluster.launch import init
from distamp.config import schema
from distamp.errors import DistampError, suggest

_POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}
_REWRITES = {"fp16": "auto_mixed_precision", "bf16": "auto_mixed_precision_onednn_bfloat16"}


@dataclass(frozen=True)
class Precision:
    mode: str
    wire: str
    loss_scale: str | float | None
    method: str = "policy"
    by_layer: bool = False  # whether the report has a table

    def __str__(self) -> str:
        return f"{self.mode}, {self.wire} on the wire, loss scale {self.loss_scale or 'off'}"


def set_precision(mode: str = "auto") -> str:
    """Sets the mode of the layers made from here on, and returns it. `auto` is the hardware's fastest."""
    mode = _resolve(mode)
    keras.config.set_dtype_policy(_POLICIES[mode])
    return mode


def configure_precision(config: schema.Precision) -> Precision:
    mode = _resolve(config.mode)
    rewrite = mode if config.method == "rewrite" else "fp32"
    has_tensor_cores, on_gpu = "fp16" in init().fast_modes, init().on_gpu
    if (rewrite == "fp16" and not has_tensor_cores) or (rewrite == "bf16" and on_gpu):
        raise DistampError(
            f"precision.method=rewrite has no suitable device for {mode}: it makes fp16 on GPUs from compute "
            "capability 7.0, and bf16 on CPUs; change precision.mode, or use precision.method=policy"
        )
    tf.config.optimizer.set_experimental_options({option: each == rewrite for each, option in _REWRITES.items()})
    tf.config.experimental.enable_tensor_float_32_execution(config.tf32)
    set_precision(mode if config.method == "policy" else "fp32")
    wire = wire_for(config.wire, computes_in_fp16=mode == "fp16")
    return Precision(mode, wire, config.loss_scale if "fp16" in (mode, wire) else None, config.method, config.report)


def _resolve(mode: str) -> str:
    if mode == "auto":
        return next(iter(init().fast_modes), "fp32")
    if mode not in _POLICIES:
        raise DistampError(f"{mode!r} is no precision mode; {suggest(mode, ['auto', *_POLICIES])}")
    return mode


def wire_for(wire: str, *, computes_in_fp16: bool) -> str:
    if wire != "auto":
        return wire
    return "fp16" if computes_in_fp16 else "fp32"  # Horovod cannot send bf16
