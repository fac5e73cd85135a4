"""The kinds of value and of section that the schema is made of."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from distamp.config.durations import SECONDS, Duration, parse_duration
from distamp.errors import suggest

IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


def _no_switch(value: object) -> object:
    if isinstance(value, bool):  # which pydantic would take as 0 or 1
        raise ValueError("should be a number")
    return value


def _relative(pattern: str) -> str:
    if pattern.startswith("/"):
        raise ValueError("should be relative to data.path")
    return pattern


def _duration(*units: str, allow_zero: bool = False) -> PlainValidator:
    return PlainValidator(partial(parse_duration, units=units, allow_zero=allow_zero))


Whole = Annotated[int, BeforeValidator(_no_switch), Field(ge=0, lt=2**32)]
Count = Annotated[Whole, Field(ge=1)]
Finite = Annotated[float, BeforeValidator(_no_switch), Field(allow_inf_nan=False)]
Number = Annotated[Finite, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
BelowOne = Annotated[Number, Field(lt=1)]
UpToOne = Annotated[Number, Field(le=1)]
# A job's number is a fine name for a folder.
Text = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: str(v) if type(v) is int else v)]
Pattern = Annotated[Text, AfterValidator(_relative)]

Length = Annotated[Duration, _duration("epochs", "steps"), PlainSerializer(str)]
Point = Annotated[Duration, _duration("epochs", "steps", "%", allow_zero=True), PlainSerializer(str)]
Interval = Annotated[Duration, _duration("steps", "epochs", *SECONDS), PlainSerializer(str)]
Time = Annotated[Duration, _duration(*SECONDS), PlainSerializer(str)]


class UnknownKey(ValueError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")

    @classmethod
    def known_keys(cls) -> set[str]:
        return {field.alias or name for name, field in cls.model_fields.items()}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and cls.model_config.get("extra") != "allow":
            for key in values:
                if key not in cls.known_keys():
                    raise UnknownKey(key, f"is an unknown key; {suggest(key, cls.known_keys())}")
        return values


class Named(Section):
    """A section whose `name` picks a built-in or an import path, and so decides its other keys."""

    name: str

    def options(self, *omit: str) -> dict[str, Any]:
        """The keys to pass on to what `name` stands for."""
        return self.model_dump(exclude={"name", *omit})


class Imported(Named):
    """The user's own: any other key is passed on, and checked against the signature once it is imported."""

    model_config = pydantic.ConfigDict(extra="allow")


class Choice:
    """The built-ins of one named section. The first is the default."""

    def __init__(
        self, built_ins: Mapping[str, type[Named]], imported: type[Named] = Imported, *, has_default: bool = True
    ) -> None:
        self.built_ins = built_ins
        self.imported = imported
        self.default_name = next(iter(built_ins)) if has_default else ""

    def section_for(self, name: object) -> type[Named]:
        return self.built_ins.get(str(name), self.imported)

    def __call__(self, values: object) -> Named:
        if not isinstance(values, dict):
            raise ValueError(f"should be a mapping, such as {{name: {self.default_name or 'module:attribute'}}}")
        name = str(values.get("name", self.default_name))
        if name not in self.built_ins and not IMPORT_PATH.fullmatch(name):
            hint = suggest(name, self.built_ins)
            raise UnknownKey("name", f"{name!r} is no built-in and no import path (module:attribute); {hint}")
        return self.section_for(name).model_validate({**values, "name": name})
