"""What share of a step really runs in half precision, read from its graph and not from the config."""

from collections.abc import Sequence

import tensorflow as tf

from distamp.cluster.collectives import Cluster
from distamp.errors import DistampError
from distamp.run.matrix_work import HALF_TYPES, Work, by_layer, matrix_work
from distamp.step.precision import Precision

_NOTABLE_SHARE = 0.05
_SLOW_HARDWARE = {
    (True, "fp16"): "a GPU below compute capability 7.0 has no Tensor Cores",
    (True, "bf16"): "a GPU below compute capability 8.0 has no bf16 arithmetic",
    (False, "fp16"): "a CPU emulates it",
    (False, "bf16"): "this CPU emulates it",
}


class PrecisionReport:
    """`rewritten` are the nodes that TensorFlow's graph optimizer has made of the traced `graphs`."""

    def __init__(
        self,
        precision: Precision,
        cluster: Cluster,
        graphs: Sequence[tf.Graph],
        rewritten: Sequence[tf.compat.v1.NodeDef] = (),
    ) -> None:
        self._precision, self._cluster, self._graphs, self._rewritten = precision, cluster, graphs, rewritten
        self._works = [work for graph in graphs for work in matrix_work(graph, rewritten)]
        self.flops = sum(work.flops for work in self._works)  # of one micro-batch, forward and backward
        self.half_share = self._share([work for work in self._works if work.dtype in HALF_TYPES])

    def require_half_precision(self) -> None:
        if self._precision.mode != "fp32" and self.flops and not self.half_share:
            cause = (
                "the graph rewrite found nothing to convert; try precision.method=policy"
                if self._precision.method == "rewrite"
                else 'take dtype="float32" and any change of the dtype policy out of the model'
            )
            raise DistampError(
                f"precision.mode is {self._precision.mode}, but no matrix product or convolution runs in it: "
                f"{cause}, or set precision.mode=fp32"
            )

    def lines(self) -> list[str]:
        mode, on_gpu = self._precision.mode, self._cluster.on_gpu
        lines = [f"half precision {self.half_share:.1%} of the matrix and convolution work"]
        if self._precision.method == "rewrite":
            lines[0] += f"; the rewrite converted {self._conversions()}"
        if mode != "fp32" and mode not in self._cluster.fast_modes:
            lines.append(f"warning: {mode} gains nothing here, since {_SLOW_HARDWARE[on_gpu, mode]}; use auto")
        missing = {name: works for name, works in by_layer(self._works).items() if _odd_sizes(works)}
        share = self._share([work for works in missing.values() for work in works])
        if on_gpu and self.half_share and share >= _NOTABLE_SHARE:
            name = max(missing, key=lambda name: self._share(missing[name]))
            lines.append(
                f"hint: {share:.0%} of that work has sizes that are no multiple of 8, which slows Tensor Cores; "
                f"most of it in {name} ({_odd_sizes(missing[name])})"
            )
        return lines + (self._table() if self._precision.by_layer else [])

    def _table(self) -> list[str]:
        layers = by_layer(self._works)
        width = max(map(len, ["layer", *layers]))
        rows = [f"{'layer':<{width}}  of work  {'runs in':<18} sizes that miss Tensor Cores"]
        for name, works in layers.items():
            types = ", ".join(sorted({work.dtype.name for work in works}))
            rows.append(
                f"{name or 'other':<{width}}  {self._share(works):>7.1%}  {types:<18} {_odd_sizes(works)}".rstrip()
            )
        return rows

    def _conversions(self) -> str:
        if self._precision.mode == "fp32":
            return "nothing: it needs fp16 on a GPU of compute capability 7.0, or bf16 on a CPU"
        if any(work.dtype in HALF_TYPES for graph in self._graphs for work in matrix_work(graph)):
            return "nothing of its own: the model is already mixed"
        types = [
            tf.as_dtype(node.attr["T"].type) for node in self._rewritten if "T" in node.attr and node.attr["T"].type
        ]
        floating = [dtype for dtype in types if dtype.is_floating]
        return f"{sum(dtype in HALF_TYPES for dtype in floating)} of {len(floating)} nodes"

    def _share(self, works: Sequence[Work]) -> float:
        return sum(work.flops for work in works) / max(self.flops, 1)


def _odd_sizes(works: Sequence[Work]) -> str:
    return ", ".join(map(str, sorted({size for work in works if work.is_forward for size in work.sizes if size % 8})))
