"""Stacks a file's bases, the file and the overrides into one config, and words what is wrong with it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from distamp.config import yaml_dialect
from distamp.config.fields import UnknownKey
from distamp.config.schema import CHOICES, Config
from distamp.errors import DistampError, suggest
from distamp.run_directory import is_in_its_run

MAX_BASES = 20
COMMAND_LINE = "command line"


class Layer(NamedTuple):
    origin: str
    values: dict[str, Any]


def load_config(path: str | Path, overrides: Sequence[str] = (), kind: type[Config] | None = Config) -> Config:
    """With no `kind`, the file is a run's own, and the keys that its train.py has added are left out."""
    layers = _read_with_bases(Path(path))
    if kind is None:
        layers = [
            Layer(origin, {k: v for k, v in values.items() if k in Config.known_keys()}) for origin, values in layers
        ]
    if is_in_its_run(Path(path)):  # which may have been moved or copied since
        layers[-1].values["run_dir"] = str(Path(path).parent)
    return validate([*layers, _read_overrides(overrides)], kind or Config)


def validate(layers: list[Layer], kind: type[Config] = Config) -> Config:
    values: dict[str, Any] = {}
    for layer in layers:
        values = _merge(_without_outdated_keys(values, layer.values), layer.values)
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        raise DistampError(_describe(error, layers)) from None


def _read_with_bases(path: Path) -> list[Layer]:
    layers: list[Layer] = []
    named_by = ""
    while len(layers) <= MAX_BASES:
        try:
            with path.open("rb") as file:
                values = yaml_dialect.parse(file.read(yaml_dialect.MAX_BYTES + 1), str(path)) or {}
        except OSError as error:
            raise DistampError(f"{named_by}cannot read {path}: {error.strerror}") from None
        if not isinstance(values, dict):
            raise DistampError(f"{path}: should hold `key: value` lines, such as `seed: 0`")
        base = values.pop("base", None)
        # A section whose keys are all commented out says nothing.
        is_set = {
            k: v
            for k, v in values.items()
            if v is not None or k in ("run_dir", "init_from") or k not in Config.known_keys()
        }
        layers.insert(0, Layer(str(path), is_set))
        if base is None:
            return layers
        path, named_by = path.parent / Path(str(base)).expanduser(), f"{path}: base: "
    raise DistampError(f"{named_by}the bases form a loop, or a chain of more than {MAX_BASES}")


def _read_overrides(overrides: Sequence[str]) -> Layer:
    values: dict[str, Any] = {}
    seen = set()
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (key and equals and text) or key.count(".") > yaml_dialect.MAX_DEPTH:
            raise DistampError(f"{COMMAND_LINE}: {override!r} should be key=value, such as optimizer.lr=0.1")
        if key in seen:
            raise DistampError(f"{COMMAND_LINE}: {key} is repeated; keep one")
        seen.add(key)
        value = yaml_dialect.parse_argument(text, f"{COMMAND_LINE}: {key}")
        for part in reversed(key.split(".")):
            value = {part: value}
        values = _merge(values, value)
    return Layer(COMMAND_LINE, values)


def _merge(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _merge(below.get(key), value) for key, value in above.items()}


def _without_outdated_keys(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Where `above` changes a section's name, drops the keys that belonged to the old one alone."""
    kept = dict(below)
    for section, choice in CHOICES.items():
        old, new = below.get(section), above.get(section)
        if not (isinstance(old, dict) and isinstance(new, dict)):
            continue
        old_name = old.get("name", choice.default_name)
        if new.get("name", old_name) != old_name:
            # One model's `hidden` is not another's.
            shared = set() if section == "model" else choice.section_for(new["name"]).known_keys()
            kept[section] = {key: value for key, value in old.items() if key in shared}
    return kept


def _describe(failure: pydantic.ValidationError, layers: list[Layer]) -> str:
    errors = failure.errors()
    error = errors[0]
    path = list(error["loc"])
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        path.append(cause.key)
        problem = str(cause)
    elif error["type"] == "missing":
        problem = "is missing"
    elif path[:2] == ["precision", "loss_scale"]:
        path, problem = path[:2], f"should be dynamic or a positive number, not {error['input']!r}"
    else:
        problem = str(cause or error["msg"].removeprefix("Input "))
        if error["type"] == "model_type":
            problem = "should be a mapping of keys"
        if not isinstance(error["input"], dict):
            problem += f", not {error['input']!r:.80}"
        if error["type"] == "literal_error":
            hint = suggest(str(error["input"]), re.findall(r"'(\w+)'", error["ctx"]["expected"]))
            problem += f"; {hint}" if hint.endswith("?") else ""
    # The topmost layer that reaches furthest along the path is the one that set the value.
    given = [layer for layer in layers if layer.values] or layers[:1]
    origin = max(reversed(given), key=lambda layer: _reach(layer.values, path)).origin
    return f"{origin}: {'.'.join(map(str, path))} {problem}"


def _reach(values: Any, path: list[Any]) -> int:
    if path and isinstance(values, dict) and path[0] in values:
        return 1 + _reach(values[path[0]], path[1:])
    return 0
