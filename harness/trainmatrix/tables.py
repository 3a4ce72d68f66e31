"""Reading configuration as people write it, with errors that name the file and the key."""

import codecs
import math
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from trainmatrix.errors import UsageError
from trainmatrix.suggestions import suggest

MAX_BYTES = 4 * 2**20
_FLAGS = {**dict.fromkeys(("true", "yes", "on", "1"), True), **dict.fromkeys(("false", "no", "off", "0"), False)}
_VARIABLE = re.compile(r"[^=\s\0]+")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply to read.") from error


class Table:
    """Values under known keys. Keys ignore letter case and take `-` for `_`; one value stands for a list of one."""

    def __init__(self, values: object, keys: Collection[str], source: str, prefix: str = "") -> None:
        self._source, self._prefix = source, prefix
        self._values: dict[str, Any] = {}
        if not isinstance(values, Mapping):
            raise UsageError(f"{source}: {prefix.rstrip('.')} must be a table, not {values!r}.")
        for written, value in values.items():
            key = written.strip().lower().replace("-", "_")
            if key not in keys:
                raise UsageError(f"{source}: unknown key {prefix}{written}. {suggest(key, keys)}")
            if key in self._values:
                self.fail(key, "is given twice. Keep one.")
            self._values[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def raw(self, key: str) -> Any:
        return self._values.get(key)

    def where(self, key: str) -> str:
        return f"{self._source}: {self._prefix}{key}"

    def fail(self, key: str, problem: str) -> NoReturn:
        raise UsageError(f"{self.where(key)} {problem}")

    def items(self, key: str) -> list[Any]:
        value = self._values.get(key, [])
        return list(value) if isinstance(value, list | tuple) else [value]

    def texts(self, key: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._text(key, value) for value in self.items(key)))

    def text(self, key: str) -> str | None:
        return self._text(key, self._values[key]) if key in self else None

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        value = self.text(key)
        if value is not None and value.lower() not in choices:
            self.fail(key, f"cannot be {value!r}. {suggest(value, choices)}")
        return value and value.lower()

    def flag(self, key: str) -> bool:
        value = str(self._values.get(key, False)).strip().lower()
        if value not in _FLAGS:
            self.fail(key, f"must be true or false, not {value!r}.")
        return _FLAGS[value]

    def positive(self, key: str) -> float | None:
        if key not in self:
            return None
        number = _number(self._values[key])
        if not 0 < number < 1e9:
            self.fail(key, f"must be a number above 0 and below a billion, not {self._values[key]!r}.")
        return number

    def integer(self, key: str, least: int, most: int) -> int | None:
        return self._integer(key, self._values[key], least, most) if key in self else None

    def integers(self, key: str, least: int, most: int) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self._integer(key, value, least, most) for value in self.items(key)))

    def variables(self, key: str, values: Mapping[str, object]) -> dict[str, str]:
        """Environment variables, whose names keep their case."""
        found = {}
        for name, value in values.items():
            if not _VARIABLE.fullmatch(name):
                self.fail(key, f"has {name!r}, which cannot name a variable.")
            if not isinstance(value, str | int | float) or "\0" in str(value):
                self.fail(key, f"must give {name} a string or a number.")
            found[name] = str(value).lower() if isinstance(value, bool) else str(value)
        return found

    def _text(self, key: str, value: object) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int | float | Path) or "\0" in str(value):
            self.fail(key, f"must be text in quotes, not {value!r}.")
        if not str(value).strip():
            self.fail(key, "is empty. Give it a value, or leave it out.")
        return str(value).strip()

    def _integer(self, key: str, value: object, least: int, most: int) -> int:
        number = _number(value)
        if not (least <= number <= most and number.is_integer()):
            advice = f" Did you mean {least}?" if number < least else ""
            self.fail(key, f"must be a whole number from {least} to {most}, not {value!r}.{advice}")
        return int(number)


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan
