"""The config's keys as `--help` lists them, read from the schema."""

import json
import typing
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from distamp.config.fields import Section
from distamp.config.schema import CHOICES, HOOKS, Config

_KEY_WIDTH = 46


def list_keys(kind: type[Config]) -> str:
    return "\n".join(["config keys, with their defaults:", *_lines(kind.model_fields, "", 1)])


def _lines(fields: dict[str, FieldInfo], prefix: str, depth: int) -> Iterator[str]:
    for name, field in fields.items():
        key = prefix + (field.alias or name)
        types = list(_types_in(field.annotation))
        sections = [each for each in types if isinstance(each, type) and issubclass(each, Section)]
        words = [each for each in types if isinstance(each, str)]
        meaning = (field.description or "") + (f" ({', '.join(words)})" if len(words) > 1 else "")
        yield _line(key if sections else f"{key}={_default_of(field)}", meaning, depth)
        if key in CHOICES or key == "hooks":
            yield from _lines_by_name(key, depth + 1)
        elif sections:
            yield from _lines(sections[0].model_fields, f"{key}.", depth + 1)


def _lines_by_name(key: str, depth: int) -> Iterator[str]:
    """First the keys that all built-ins share, then those of each."""
    choice = CHOICES.get(key, HOOKS)
    first, *others = (section.model_fields for section in choice.built_ins.values())
    shared = {name: field for name, field in first.items() if all(repr(o.get(name)) == repr(field) for o in others)}
    yield from _lines({name: field for name, field in shared.items() if name != "name"}, f"{key}.", depth)
    for name, section in choice.built_ins.items():
        yield _line(f"{key}.name={name}", "the default" if name == choice.default_name else "", depth)
        yield from _lines({k: v for k, v in section.model_fields.items() if k not in shared}, f"{key}.", depth + 1)
    yield _line(f"{key}.name=module:attribute", "your own, which gets any other keys", depth)


def _types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _types_in(argument)


def _default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "(required)"
    return json.dumps(field.get_default(call_default_factory=True, validated_data={}), default=str).replace('"', "")


def _line(key: str, meaning: str, depth: int) -> str:
    return f"{'  ' * depth + key:<{_KEY_WIDTH}}  {meaning}".rstrip()
