"""Configuration as people write it, read into pydantic models, with errors that name the file and the key."""

import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from trainmatrix.base.errors import UsageError
from trainmatrix.base.text import suggest

MAX_BYTES = 4 * 2**20
_FLAGS = {**dict.fromkeys(("true", "yes", "on", "1"), True), **dict.fromkeys(("false", "no", "off", "0"), False)}
_VARIABLE = re.compile(r"[^=\s\0]+")

_Item = TypeVar("_Item")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply to read.") from error


class BadKeyError(ValueError):
    """For a validator of a whole table that blames one key. Any validator's message completes "KEY ..."."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class UnknownKeyError(BadKeyError):
    """Its message only suggests other keys."""


class NotATableError(ValueError):
    """A plain value stands where a table belongs."""


class Table(BaseModel):
    """Keys ignore letter case and take `-` for `_`. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, values: object) -> dict[str, Any]:
        return cls.normalized(values)

    @classmethod
    def normalized(cls, values: object) -> dict[str, Any]:
        """The values under the model's own spelling of their keys."""
        if not isinstance(values, Mapping):
            raise NotATableError(f"must be a table, not {values!r}.")
        keys, found = [field.alias or name for name, field in cls.model_fields.items()], {}
        for written, value in values.items():
            key = written.strip().lower().replace("-", "_")
            if key not in keys:
                raise UnknownKeyError(written, suggest(key, keys))
            if key in found:
                raise BadKeyError(key, "is given twice. Keep one.")
            found[key] = value
        return found

    @classmethod
    def read(cls, values: object, source: object, *within: str, context: object = None) -> Self:
        """`within` are the keys that lead to this table in its `source`."""
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error") or ValueError("is missing.")
            raise usage_error(cause, source, *within, *first["loc"]) from None

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def usage_error(cause: ValueError, source: object, *steps: str | int) -> UsageError:
    """Names a place as in `rule[2].cells`. The place of a plain value in its list is left out."""
    path = [*steps, cause.key] if isinstance(cause, BadKeyError) else list(steps)
    if isinstance(path[-1], int) and not isinstance(cause, NotATableError):
        path.pop()
    key = "".join(f"[{step + 1}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    return UsageError(
        f"{source}: unknown key {key}. {cause}" if isinstance(cause, UnknownKeyError) else f"{source}: {key} {cause}"
    )


def as_list(value: object) -> list[Any]:
    """One value stands for a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def as_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Path) or "\0" in str(value):
        raise ValueError(f"must be text in quotes, not {value!r}.")
    if not str(value).strip():
        raise ValueError("is empty. Give it a value, or leave it out.")
    return str(value).strip()


def as_variables(values: Mapping[str, object]) -> dict[str, str]:
    """Environment variables, whose names keep their case."""
    for name, value in values.items():
        if not _VARIABLE.fullmatch(name):
            raise ValueError(f"has {name!r}, which cannot name a variable.")
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise ValueError(f"must give {name} a string or a number.")
    return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in values.items()}


def _flag(value: object) -> bool:
    if (word := str(value).strip().lower()) not in _FLAGS:
        raise ValueError(f"must be true or false, not {word!r}.")
    return _FLAGS[word]


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _positive(value: object) -> float:
    if not 0 < (number := _number(value)) < 1e9:
        raise ValueError(f"must be a number above 0 and below a billion, not {value!r}.")
    return number


def whole(least: int, most: int) -> BeforeValidator:
    def check(value: object) -> int:
        if not (least <= (number := _number(value)) <= most and number.is_integer()):
            advice = f" Did you mean {least}?" if number < least else ""
            raise ValueError(f"must be a whole number from {least} to {most}, not {value!r}.{advice}")
        return int(number)

    return BeforeValidator(check)


def one_of(choices: Collection[str]) -> BeforeValidator:
    def check(value: object) -> str:
        if (text := as_text(value)).lower() not in choices:
            raise ValueError(f"cannot be {text!r}. {suggest(text, choices)}")
        return text.lower()

    return BeforeValidator(check)


def must(holds: Callable[[Any], object], problem: str) -> AfterValidator:
    """`problem` may name the value as `{!r}`."""

    def check(value: _Item) -> _Item:
        if not holds(value):
            raise ValueError(problem.format(value))
        return value

    return AfterValidator(check)


Text = Annotated[str, BeforeValidator(as_text)]
FilePath = Annotated[Path, BeforeValidator(lambda given: os.path.expanduser(as_text(given)))]
Flag = Annotated[bool, BeforeValidator(_flag)]
Positive = Annotated[float, BeforeValidator(_positive)]
# A list in which each item counts once.
Several = Annotated[tuple[_Item, ...], BeforeValidator(as_list), AfterValidator(lambda got: tuple(dict.fromkeys(got)))]
