"""`distamp plot`: the curves of one or several runs, finished or not."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from distamp.errors import DistampError
from distamp.extras import require_extra
from distamp.run_directory import METRICS, read_records, writing

_LOSSES = ("training loss", "test loss")
_PANELS = {"lr": "learning rate", "loss_scale": "loss scale", "examples_per_second": "examples a second"}


def plot(runs: list[Path], out: Path) -> None:
    if out.suffix.lower() not in (".png", ".svg"):
        raise DistampError(f"--out should end in .png or .svg, not {out.name}")
    require_extra("plot", "matplotlib")
    from matplotlib.figure import Figure

    curves = [_curves_of(run) for run in runs]
    scores = sorted({name for each in curves for name in each} - {*_LOSSES, *_PANELS.values()})
    titles = [*_LOSSES, *scores, *_PANELS.values()]
    rows = -(-len(titles) // 3)
    figure = Figure(figsize=(11, 3 * rows), layout="constrained")
    for index, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, 3, index, title=title, xlabel="epoch")
        for number, each in enumerate(curves):
            epochs, values = each.get(title, ([], []))
            axes.plot(epochs, values, color=f"C{number}", marker="." if len(epochs) < 40 else None)
        axes.grid(alpha=0.3)
        axes.set_xlim(left=0)
        if title == "loss scale":
            axes.set_yscale("log", base=2)
        elif title in _PANELS.values():
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    shared = os.path.commonpath([run.resolve().parent for run in runs])
    legend = figure.legend(
        figure.axes[0].lines, ["run"] * len(runs), loc="outside upper center", ncols=3, frameon=False
    )
    for text, run in zip(legend.get_texts(), runs, strict=True):  # as plain text, even with a $ or a leading _
        text.set(text=str(run.resolve().relative_to(shared)), parse_math=False)
    with writing(out):
        figure.savefig(out, dpi=100)
    print(f"wrote {out}")


def _curves_of(run: Path) -> dict[str, tuple[Any, Any]]:
    """Each by epoch, on which runs with different batches line up."""
    records = read_records(run / METRICS)
    logs = [record for record in records if "epoch" in record]
    if not logs:
        raise DistampError(f"{run} has no lines in {METRICS}; name a run directory that has logged a step")
    epochs, steps = (np.array([0] + [log[key] for log in logs]) for key in ("epoch", "step"))
    own = {key for log in logs for key in log} - {"step", "epoch", "skipped_steps"}
    titles = {**{key: f"training {key}" for key in own}, **_PANELS}
    curves = {title: (epochs[1:], np.array([log.get(key) for log in logs], float)) for key, title in titles.items()}
    evaluations = [record for record in records if "eval" in record]
    at = np.array([record["step"] for record in evaluations])
    beyond = np.maximum(at - steps[-1], 0) * (epochs[-1] - epochs[-2]) / max(steps[-1] - steps[-2], 1)
    for name in {
        name for record in evaluations for name, value in record["eval"].items() if not isinstance(value, list)
    } - {"examples"}:
        values = np.array([record["eval"].get(name) for record in evaluations], float)
        curves[f"test {name}"] = (np.interp(at, steps, epochs) + beyond, values)
    return curves
