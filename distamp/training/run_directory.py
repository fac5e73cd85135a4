"""The files that a run leaves. Only rank 0 touches them, so only its host needs to see the folder."""

import contextlib
import itertools
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from distamp.errors import DistampError

CONFIG, METRICS, SUMMARY, WEIGHTS = "config.yaml", "metrics.jsonl", "summary.json", "model.weights.h5"


def create(run_dir: str | None, config_name: str) -> Path:
    try:
        if run_dir is None:
            return _create_fresh(f"runs/{config_name}-{time.strftime('%Y%m%d-%H%M%S')}")
        directory = Path(run_dir).expanduser()
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DistampError(f"run_dir: cannot create {error.filename}: {error.strerror}") from None
    for name in (METRICS, SUMMARY, WEIGHTS):
        if (directory / name).exists():
            raise DistampError(f"run_dir: {directory} holds an earlier run's {name}; name another, or remove it")
    return directory


def _create_fresh(stem: str) -> Path:
    for attempt in itertools.count(1):  # the jobs of an array start within one second
        directory = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` once it is written whole."""
    scratch = path.with_name(f".partial.{path.name}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_weights(directory: Path, model: keras.Model) -> None:
    with atomically(directory / WEIGHTS) as scratch:
        model.save_weights(scratch)


def to_json(record: dict[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN, so it becomes null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(record), indent=indent) + "\n"
