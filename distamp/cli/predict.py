"""`distamp predict`: a CSV with a row for each input, in order, from one process or from all ranks of a launch."""

import contextlib
import csv
import io
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from distamp.cluster import launch, launcher, native_log
from distamp.data.sources.cache import whole_or_absent
from distamp.errors import DistampError
from distamp.run_directory import writing

if TYPE_CHECKING:
    from distamp.cli.predict_inputs import Inputs
    from distamp.cli.trained_model import TrainedModel

PROGRESS_SECONDS = 5
_HEADER_START = b"file,label,probability"
_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")
Row = list[Any]


def predict(
    run_dir: Path, inputs: str, out: Path, weights: str | None = None, batch: int = 32, overrides: Sequence[str] = ()
) -> None:
    if batch < 1:
        raise DistampError(f"--batch should be 1 or more, not {batch}")
    task = launcher.launched_as()
    # A batch script has SLURM_NTASKS too, though it is one process.
    cluster = launch.init() if task.size > 1 and task.variable != "SLURM_NTASKS" else None
    rank, ranks, gather = (cluster.rank, cluster.size, cluster.gather) if cluster else (0, 1, lambda value: [value])
    if rank == 0:
        _require_nothing_to_lose(out)
    native_log.import_tensorflow()
    with native_log.captured():  # without a GPU, TensorFlow logs an error that is none
        sys.modules["tensorflow"].config.list_physical_devices()
    from distamp.cli.predict_inputs import find_inputs
    from distamp.cli.trained_model import TrainedModel

    trained = TrainedModel(run_dir, weights, overrides)
    found, label = find_inputs(inputs, trained), _labeller(trained)
    if len({tuple(each) for each in gather([found.total, trained.origin])}) > 1:
        raise DistampError(f"the ranks see different files in {inputs} or {run_dir}; give all the same, at rest")
    failures, told = 0, -np.inf
    with _csv_file(out, has_text=bool(found.text_of)) if rank == 0 else contextlib.nullcontext() as write:
        # The batches are the same on any number of ranks, which take them in turn.
        for first in range(0, found.total, batch * ranks):
            if write and time.monotonic() > told + PROGRESS_SECONDS:
                print(f"labelled {first:,} of {found.total:,} in {found.origin}", file=sys.stderr, flush=True)
                told = time.monotonic()
            mine = range(first + rank * batch, min(first + (rank + 1) * batch, found.total))
            for rows, problems in gather(_rows_of(mine, found, label)):
                failures += len(problems)
                if write:
                    write(rows)
                    sys.stderr.writelines(f"warning: {problem}\n" for problem in problems)
    gather("rank 0 has written the file")
    if rank == 0:
        print(f"wrote {out}: {found.total:,} rows for {found.origin}, from {trained.origin}", flush=True)
        if failures:
            sys.exit(f"error: {failures} of them could not be read, and have no label; the warnings above name them")


def _rows_of(indices: range, found: "Inputs", label: Callable[[list[Any]], list[Row]]) -> tuple[list[Row], list[str]]:
    examples, problems = {}, []
    for index in indices:
        try:
            examples[index] = found.read(index)
        except DistampError as error:
            problems.append(str(error))
    labels = dict(zip(examples, label(list(examples.values())), strict=True)) if examples else {}
    texts = [[found.text_of(index)] if found.text_of and index in examples else [] for index in indices]
    return [[found.name_of(i), *labels.get(i, ["", ""]), *t] for i, t in zip(indices, texts, strict=True)], problems


def _labeller(trained: "TrainedModel") -> Callable[[list[Any]], list[Row]]:
    """From some examples' inputs to the label and the probability of each."""
    import tensorflow as tf

    from distamp.data.augment import to_model_input
    from distamp.data.one_by_one import stacked

    model, config = trained.model, trained.config
    if config.data.paired_preset() and not trained.num_outputs:
        model.compile(sampler="greedy")
        return lambda prompts: [[answer, ""] for answer in model.generate(prompts, strip_prompt=True)]

    @tf.function(reduce_retracing=True, autograph=False)
    def forward(inputs: Any) -> Any:
        return model(to_model_input(inputs, config.data.augment.normalize), training=False)

    def label(examples: list[Any]) -> list[Row]:
        outputs, *others = (each.numpy() for each in tf.nest.flatten(forward(stacked(examples))))
        has_classes = config.task.name == "classification" or (config.task.name != "regression" and trained.class_names)
        if others or outputs.ndim > 2 or (outputs[0].size > 1 and not has_classes):
            raise DistampError("predict gives one class or one number an input; for this model, use distamp.load_model")
        logits = outputs.reshape(len(examples), -1).astype(np.float64)
        if not np.isfinite(logits).all():
            raise DistampError("the model's outputs are NaN or inf; look for NaN in the inputs, or try --weights best")
        if not has_classes:
            return [[float(f"{value:.7g}"), ""] for value in logits[:, 0]]
        logits = np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits  # a lone logit is class 1's
        chances = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        names = dict(enumerate(trained.class_names))
        return [
            [names.get(i, i), round(p, 6)] for i, p in zip(logits.argmax(1).tolist(), chances.tolist(), strict=True)
        ]

    return label


def _require_nothing_to_lose(out: Path) -> None:
    """Only earlier predictions are replaced."""
    if out.exists():
        with writing(out), out.open("rb") as file:
            if file.read(len(_HEADER_START)) not in (b"", _HEADER_START):
                raise DistampError(f"{out} exists, and holds no predictions; remove it, or name another")


@contextlib.contextmanager
def _csv_file(out: Path, *, has_text: bool) -> Iterator[Callable[[list[Row]], None]]:
    def write(rows: list[Row]) -> None:
        lines = io.StringIO()
        # A spreadsheet runs a cell that starts like a formula. After ./ a file's name is text, and still its path.
        cells = ([_as_text(name, "./"), *(_as_text(cell, "'") for cell in rest)] for name, *rest in rows)
        csv.writer(lines, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(cells)
        file.write(lines.getvalue().encode(errors="backslashreplace"))

    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with whole_or_absent(out) as file:
            file.write(_HEADER_START + (b",text\n" if has_text else b"\n"))
            yield write


def _as_text(cell: Any, prefix: str) -> Any:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not re.fullmatch(r"[-+][\d.]+", cell)
    return prefix + cell if is_formula else cell
