"""cuDNN's fused attention, which TensorFlow's XLA holds but has no op for. It never stores the scores."""

import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_custom_call_v2

_TYPES = {tf.float16: "F16", tf.bfloat16: "BF16"}
_TOLERANCE = {tf.float16: 0.01, tf.bfloat16: 0.05}  # of the largest value
# The axes that each product sums over, for tensors of (batch, head, context, width).
_FORWARD = {"bmm1": (3, 3), "bmm2": (3, 2)}
_BACKWARD = {"bmm1_grad_gemm1": (2, 2), "bmm1_grad_gemm2": (3, 2), "bmm2_grad_gemm1": (2, 2), "bmm2_grad_gemm2": (3, 3)}


def is_wanted() -> bool:
    return os.environ.get("DISTAMP_CUDNN_ATTENTION") == "1"


def can_attend(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, is_causal: bool, plain: Callable[..., tf.Tensor]
) -> bool:
    """Whether it is wanted, takes these, and has given the results of `plain` for such shapes on this device."""
    if not (is_wanted() and queries.dtype in _TYPES and queries.shape.is_fully_defined()):
        return False
    is_alike = keys.shape == values.shape and (queries.shape == keys.shape or not is_causal)
    shapes = tuple((1, *each.shape[1:]) for each in (queries, keys, values))
    return bool(is_alike) and is_proved(shapes, queries.dtype, is_causal, plain)


def attend(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, *, is_causal: bool) -> tf.Tensor:
    @tf.custom_gradient
    def fused(*operands: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], Sequence[tf.Tensor]]]:
        results = [tf.TensorSpec(queries.shape, queries.dtype), tf.TensorSpec(queries.shape[:3], tf.float32)]
        attended, statistics = call_kernel(operands, results, is_causal)
        return attended, lambda upstream: call_kernel([*operands, statistics, upstream, attended], operands, is_causal)

    return fused(queries, keys, values)


def call_kernel(operands: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec], is_causal: bool) -> list[tf.Tensor]:
    """The forward kernel for three operands, and the backward one for six. XLA defines the settings."""
    (queries, keys, *_), is_forward = operands, len(operands) == 3
    settings = {
        "algorithm": {"math_type": "TENSOR_OP_MATH"},
        "fmha_scale": 1.0,
        "intermediate_tensor_shape": {
            "element_type": _TYPES[queries.dtype],
            "dimensions": [*queries.shape[:3], keys.shape[2]],
            "is_dynamic_dimension": [False] * 4,
            "layout": {"minor_to_major": [3, 2, 1, 0]},
        },
        "is_flash_attention": True,
        "mask_type": "CAUSAL" if is_causal else "NO_MASK",
        "max_seg_per_batch": 1,
    }
    for name, (left, right) in (_FORWARD if is_forward else _BACKWARD).items():
        settings[f"{name}_dot_dimension_numbers"] = {
            **{"lhs_contracting_dimensions": [left], "rhs_contracting_dimensions": [right]},
            **{"lhs_batch_dimensions": [0, 1], "rhs_batch_dimensions": [0, 1]},
        }
    *outputs, _ = xla_custom_call_v2(
        list(operands),
        "__cudnn$fmhaSoftmax" if is_forward else "__cudnn$fmhaSoftmaxBackward",
        json.dumps({"cudnn_fmha_backend_config": settings}),
        has_side_effect=False,
        result_dtypes=[*(each.dtype for each in results), tf.uint8],  # XLA sizes this last one, the scratch space
        result_shapes=[*(each.shape for each in results), [0]],
    )
    return list(outputs)


@functools.cache
def is_proved(
    shapes: tuple[tuple[int, ...], ...], dtype: tf.DType, is_causal: bool, plain: Callable[..., tf.Tensor]
) -> bool:
    random = np.random.RandomState(0)
    upstream, queries, keys, values = (random.randn(*shape) for shape in (shapes[0], *shapes))

    def results_of(function: Callable[..., tf.Tensor]) -> list[np.ndarray]:
        @tf.function(jit_compile=True, autograph=False)
        def results(upstream: tf.Tensor, *operands: tf.Tensor) -> list[tf.Tensor]:
            attended = function(*operands, is_causal=is_causal)
            return [attended, *tf.gradients(attended, list(operands), upstream)]

        arrays = [tf.constant(each, dtype) for each in (upstream, queries / shapes[0][3] ** 0.5, keys, values)]
        return [np.asarray(each, np.float32) for each in results(*arrays)]

    try:
        with ThreadPoolExecutor(1) as thread:  # which is outside the caller's trace and tape
            found, expected = thread.map(results_of, (attend, plain))
    except tf.errors.OpError as error:
        problem = f"does not run here ({error.message.splitlines()[0]:.200})"
    else:
        pairs = zip(found, expected, strict=True)
        if all(np.abs(ours - theirs).max() < _TOLERANCE[dtype] * np.abs(theirs).max() for ours, theirs in pairs):
            return True
        problem = "does not give the plain results"
    print(f"warning: cuDNN's attention {problem}, and is not used", file=sys.stderr, flush=True)
    return False
