"""Where a step's time goes, and how much of the hardware it uses."""

import resource
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from distamp.cluster.collectives import Cluster

INPUT_BOUND, EXCHANGE_BOUND = 0.2, 0.3  # shares of a step
# Dense fp16 and bf16 TFLOP/s, from NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {
    **{"V100": 125, "Tesla T4": 65, "A100": 312, "A40,": 150, "A10,": 125, "L40S": 362, "L4,": 121},
    **{"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250},
}


class StepTime(NamedTuple):
    """In seconds, on one rank."""

    whole: float
    input: float  # waiting for a batch
    exchange: float  # from this rank's last gradient to the sums' arrival, so with the wait for slower ranks


def measure_usage(cluster: Cluster, total: StepTime, flops: float, *, is_half: bool) -> dict[str, Any]:
    """Call it on all ranks, with the time and the matrix work of the same steps."""
    memory = (
        tf.config.experimental.get_memory_info("GPU:0")["peak"]
        if cluster.on_gpu
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    rows = np.array(
        cluster.gather([total.input / total.whole, total.exchange / total.whole, flops / total.whole, memory])
    )
    inputs, exchanges, rates, memories = rows.T
    peak = next((peak for name, peak in _PEAKS.items() if name in cluster.hardware.description), None)
    # One rank that waits for input makes the others wait in the exchange, and only the last to come times the network.
    is_network_bound = exchanges.min() > EXCHANGE_BOUND
    return {
        "input": inputs.mean(),
        "compute": 1 - inputs.mean() - exchanges.mean(),
        "exchange": None if cluster.on_gpu and cluster.size > 1 else exchanges.mean(),  # timing it would stall a GPU
        "limit": "input" if inputs.max() > INPUT_BOUND else "exchange" if is_network_bound else "compute",
        "flops_per_second": rates.mean(),
        "utilisation": rates.mean() / (peak * 1e12) if peak and is_half else None,
        "peak_memory": int(memories.max()),
    }


def describe_usage(usage: dict[str, Any]) -> str:
    if usage["exchange"] is None:
        shares = "compute and exchange {compute:.0%} (--benchmark parts them)"
    else:
        shares = "compute {compute:.0%}, exchange {exchange:.0%}"
    line = f"a step's time  input {usage['input']:.0%}, {shares.format(**usage)}; a rank has "
    if usage["flops_per_second"]:
        line += f"{usage['flops_per_second'] / 1e9:,.1f} GFLOP/s"
        line += f" ({usage['utilisation']:.0%} of its GPU's peak) and " if usage["utilisation"] else " and "
    hints = {
        "input": "\nhint: the run is input-bound; give each rank more cores, or pack the data onto a faster disk",
        "exchange": "\nhint: the exchange is the limit; raise batch.per_rank or batch.accumulate, use "
        "precision.wire=fp16, or check the network with `distamp doctor`",
    }
    return f"{line}{usage['peak_memory'] / 1e9:.2f} GB at most{hints.get(usage['limit'], '')}"
