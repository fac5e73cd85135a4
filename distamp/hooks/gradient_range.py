"""Shows where the averaged gradient lies in fp16's range, and where an overflow began."""

from typing import Any

import numpy as np

from distamp import run_directory as files
from distamp.run.run import Run

# Bin e counts the magnitudes from 2**e up to 2**(e + 1). The outer two also take all beyond them.
LOWEST, HIGHEST = -60, 20
_ROUNDS_TO_ZERO, _SMALLEST_NORMAL, _LARGEST = 2.0**-25, 2.0**-14, 65504.0


class GradientRange:
    def on_start(self, run: Run) -> None:
        self._gradients = run.optimizer.keep_gradients()
        self._skipped, self._scale = int(run.optimizer.skipped_steps.numpy()), 1.0
        if run.cluster.rank == 0:
            files.keep_records(run.directory / files.GRADIENTS, lambda record: record["step"] <= run.step)

    def before_step(self, run: Run) -> None:
        self._scale = float(run.optimizer.loss_scale.numpy())

    def after_step(self, run: Run) -> None:
        before, self._skipped = self._skipped, int(run.optimizer.skipped_steps.numpy())
        if self._skipped > before and run.cluster.rank == 0:
            # The backward pass starts at the last layer, and spoils all that comes after an overflow.
            spoilt = (variable.path for variable, kept in self._gradients[::-1] if not np.isfinite(kept.numpy()).all())
            name = next(spoilt, "the loss, the gradient's norm or batch norm's statistics")
            self._write(run, {"overflow": name}, f"overflowed, first in {name}")

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        if run.cluster.rank > 0:
            return
        sizes = np.abs(np.concatenate([kept.numpy().ravel() for _, kept in self._gradients]))
        nonzero = sizes[np.isfinite(sizes) & (sizes > 0)]
        if not nonzero.size:
            return
        counts = np.bincount((np.frexp(nonzero)[1] - 1).clip(LOWEST, HIGHEST) - LOWEST)
        scaled = nonzero * self._scale
        shares = {
            "zero": float(np.mean(sizes == 0)),
            "underflow_unscaled": float(np.mean(nonzero <= _ROUNDS_TO_ZERO)),
            "underflow": float(np.mean(scaled <= _ROUNDS_TO_ZERO)),
            "subnormal": float(np.mean(scaled < _SMALLEST_NORMAL)),
            "too_large": float(np.mean(scaled > _LARGEST)),
        }
        histogram = {str(LOWEST + index): count for index, count in enumerate(counts.tolist()) if count}
        exponents = list(histogram)
        self._write(
            run,
            {**shares, "exponents": histogram},
            f"from 2^{exponents[0]} to 2^{exponents[-1]}; in fp16, {shares['underflow']:.2%} would underflow, "
            f"and {shares['underflow_unscaled']:.2%} with no scale",
        )

    def _write(self, run: Run, record: dict[str, Any], text: str) -> None:
        line = files.to_json({"step": run.step, "loss_scale": self._scale, **record})
        files.append(run.directory / files.GRADIENTS, line.encode())
        print(f"gradients at step {run.step}, loss scale {self._scale:g}: {text}\n", end="", flush=True)
