"""What may, and what may not, change when a run is resumed."""

from collections.abc import Iterator
from typing import Any

from distamp.config.schema import Config

# These say where, how fast and how closely watched a run goes, not what it learns. The data is compared by content.
MAY_CHANGE = (
    "run_dir",
    "init_from",
    "data.path",
    "data.test_path",
    "data.mirror",
    "model.weights",
    "batch.per_rank",
    "batch.accumulate",
    "train.duration",
    "train.xla",
    "train.eager",
    "train.autotune",
    "train.deterministic",
    "precision",
    "eval",
    "checkpoint",
    "log",
    "cluster",
    "hooks",
)


def recipe_changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A phrase for each key that differs and must not."""
    # Through the schema, which gives keys that are newer than the saved config their defaults.
    saved = Config.model_validate(saved).model_dump(by_alias=True)
    return list(_changes(saved, now, ""))


def _changes(saved: Any, now: Any, path: str) -> Iterator[str]:
    if path in MAY_CHANGE or saved == now:
        return
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        yield f"{path} was {saved} and is now {now}"
        return
    for key in ["name"] if saved.get("name") != now.get("name") else saved | now:
        yield from _changes(saved.get(key), now.get(key), f"{path}.{key}".lstrip("."))
