"""Settles the type that layers compute in, the one that gradients travel in, and the loss scale. Weights stay fp32."""

from dataclasses import dataclass

import keras
import tensorflow as tf

from distamp.cluster.launch import init
from distamp.config import schema
from distamp.errors import DistampError, suggest

LossScaleSetting = str | float | None
_POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}
_REWRITES = {"fp16": "auto_mixed_precision", "bf16": "auto_mixed_precision_onednn_bfloat16"}
# Gradients are divided by the rank count before they become fp16. On many ranks, this much scale must be left.
_FEW_RANKS, _SMALLEST_SCALE_A_RANK = 8, 16


@dataclass(frozen=True)
class Precision:
    mode: str
    wire: str
    loss_scale: LossScaleSetting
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
    mode, cluster = _resolve(config.mode), init()
    rewrite = mode if config.method == "rewrite" else "fp32"
    if (rewrite == "fp16" and "fp16" not in cluster.fast_modes) or (rewrite == "bf16" and cluster.on_gpu):
        raise DistampError(
            f"precision.method=rewrite has no suitable device for {mode}: it makes fp16 on GPUs from compute "
            "capability 7.0, and bf16 on CPUs; change precision.mode, or use precision.method=policy"
        )
    tf.config.optimizer.set_experimental_options({option: each == rewrite for each, option in _REWRITES.items()})
    tf.config.experimental.enable_tensor_float_32_execution(config.tf32)
    set_precision(mode if config.method == "policy" else "fp32")
    setting = config.loss_scale if "fp16" in (mode, config.wire) else None
    wire, loss_scale = settle(config.wire, setting, computes_in_fp16=mode == "fp16", ranks=cluster.size)
    return Precision(mode, wire, loss_scale, config.method, config.report)


def settle(
    wire: str, loss_scale: LossScaleSetting, *, computes_in_fp16: bool, ranks: int
) -> tuple[str, LossScaleSetting]:
    """What "auto" stands for in either. Horovod cannot send bf16."""
    if loss_scale == "auto":
        loss_scale = "dynamic" if computes_in_fp16 or wire == "fp16" else None
    needed = _SMALLEST_SCALE_A_RANK * ranks
    would_underflow = ranks > _FEW_RANKS and not isinstance(loss_scale, str) and (loss_scale or 1) < needed
    if wire == "fp16" and would_underflow:
        raise DistampError(
            f"on {ranks} ranks, small gradients vanish on an fp16 wire at a loss scale of {loss_scale or 1:g}; "
            f"use the dynamic scale, one of at least {needed}, or the fp32 wire"
        )
    if wire == "auto":
        wire = "fp16" if computes_in_fp16 and not would_underflow else "fp32"
    return wire, loss_scale


def policy_is_fp16() -> bool:
    return bool(keras.config.dtype_policy().compute_dtype == "float16")


def is_rewritten(mode: str) -> bool:
    """Whether TensorFlow's graph optimizer converts the step to this mode, which XLA would bypass."""
    return bool(tf.config.optimizer.get_experimental_options().get(_REWRITES[mode]))


def _resolve(mode: str) -> str:
    if mode == "auto":
        return next(iter(init().fast_modes), "fp32")
    if mode not in _POLICIES:
        raise DistampError(f"{mode!r} is no precision mode; {suggest(mode, ['auto', *_POLICIES])}")
    return mode
