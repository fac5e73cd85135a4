"""What may, and what may not, change when a run is resumed."""

from collections.abc import Iterator
from typing import Any

import pydantic

from distamp.config.schema import Config

# These say where, how fast and how closely watched a run goes, not what it learns. The data is compared by content.
MAY_CHANGE = (
    "run_dir",
    "init_from",
    "data.path",
    "data.test_path",
    "data.mirror",
    "data.train_folder",
    "data.test_folder",
    "data.train_files",
    "data.test_files",
    "data.pixel_max",
    "model.weights",
    "batch.per_rank",
    "batch.accumulate",
    "train.duration",
    "train.xla",
    "train.eager",
    "train.recompute",
    "train.autotune",
    "train.deterministic",
    "optimizer.shard",
    "precision",
    "eval",
    "checkpoint",
    "log",
    "cluster",
    "hooks",
)


def recipe_changes(saved: dict[str, Any], now: Config) -> list[str]:
    """A phrase for each key that differs and must not."""
    # Through the schema, which gives keys that are newer than the saved config their defaults.
    known = {key: value for key, value in saved.items() if key in now.known_keys()}
    try:
        saved = saved | type(now).model_validate(known).as_values()
    except pydantic.ValidationError:  # a fork has changed its own keys
        saved = saved | stored_config(saved).as_values()
    return list(_changes(saved, now.as_values(), ""))


def stored_config(values: dict[str, Any]) -> Config:
    """A run's config, less the keys that only its own train.py knows."""
    return Config.model_validate({key: value for key, value in values.items() if key in Config.known_keys()})


def _changes(saved: Any, now: Any, path: str) -> Iterator[str]:
    if path in MAY_CHANGE or saved == now:
        return
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        yield f"{path} was {saved} and is now {now}"
        return
    for key in ["name"] if saved.get("name") != now.get("name") else saved | now:
        yield from _changes(saved.get(key), now.get(key), f"{path}.{key}".lstrip("."))
