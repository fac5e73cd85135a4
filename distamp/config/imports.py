"""Turns a config's `name` into the object that it stands for."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from distamp.errors import DistampError, suggest


def construct(section: str, name: str, built_ins: Mapping[str, Any], /, *arguments: Any, **options: Any) -> Any:
    """Calls the built-in `name`, or what its import path leads to, after checking the options against it."""
    target = built_ins.get(name) or resolve(section, name)
    signature = inspect.signature(target)
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        parameters = list(signature.parameters)[len(arguments) :]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        unknown = [key for key in options if key not in parameters and not takes_any]
        if unknown:
            hint = suggest(unknown[0], parameters) if parameters else "it takes none"
            raise DistampError(f"{section}.{unknown[0]} is an unknown key for {name}; {hint}") from None
        raise DistampError(f"{section}: cannot call {name}{signature}: {error}") from None
    return target(*arguments, **options)


def resolve(section: str, name: str) -> Callable[..., Any]:
    # Python looks beside train.py; people also keep their modules where they start it.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module_name, _, attribute = name.partition(":")
    try:
        target = pkgutil.resolve_name(f"{module_name}:")
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module is there, and its traceback shows which of its own imports failed
        raise DistampError(
            f"{section}.name: there is no module {module_name} beside train.py, "
            "in the working directory or on PYTHONPATH"
        ) from None
    for part in attribute.split("."):
        if not hasattr(target, part):
            public = [known for known in dir(target) if not known.startswith("_")]
            raise DistampError(f"{section}.name: {module_name} has no {part}; {suggest(part, public)}")
        target = getattr(target, part)
    if not callable(target):
        raise DistampError(f"{section}.name: {name} should be a function or a class")
    return target
