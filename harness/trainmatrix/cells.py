"""Cell names, and the patterns that select them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from trainmatrix.errors import UsageError
from trainmatrix.suggestions import nearest, suggest

AXES = ("suite", "strategy", "precision", "devices")
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
_ALIASES = {
    **dict.fromkeys(("float32", "f32", "32", "float", "single"), "fp32"),
    **dict.fromkeys(("tensorfloat32", "tfloat32"), "tf32"),
    **dict.fromkeys(("bfloat16",), "bf16"),
    **dict.fromkeys(("float16", "f16", "16", "half"), "fp16"),
}


def precision_name(written: str) -> str:
    return _ALIASES.get(written.lower(), written.lower())


def is_glob(part: str) -> bool:
    return any(character in part for character in "*?[")


@dataclass(frozen=True, slots=True, order=True)
class Cell:
    """One point of the matrix."""

    suite: str
    strategy: str
    precision: str
    devices: int

    @property
    def id(self) -> str:
        return f"{self.suite}/{self.strategy}/{self.precision}/{self.devices}"

    @property
    def parts(self) -> tuple[str, str, str, str]:
        return self.suite, self.strategy, self.precision, str(self.devices)


@dataclass(frozen=True, slots=True)
class Pattern:
    """A cell name with globs. Letter case does not matter, and missing parts mean `*`."""

    text: str = field(compare=False)
    parts: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        written = text.strip().rstrip("/").split("/")
        if len(written) > len(AXES) or not text.strip():
            raise UsageError(f"{text!r} is not a pattern: write {'/'.join(AXES)}, with * for any part.")
        suite, strategy, precision, devices = [part.strip().lower() or "*" for part in [*written, "", "", ""][:4]]
        return cls(text, (suite, strategy, precision_name(precision), devices))

    def matches(self, cell: Cell) -> bool:
        return all(self.matches_part(axis, value) for axis, value in enumerate(cell.parts))

    def matches_part(self, axis: int, value: str) -> bool:
        part = self.parts[axis]
        return part in ("*", value.lower()) or fnmatchcase(value.lower(), part)

    def names_devices(self, cell: Cell) -> bool:
        """Whether it asks for this cell's device count outright, rather than by a wildcard."""
        return not set(self.parts[3]) & set("*?") and self.matches(cell)


def select(cells: Sequence[Cell], patterns: Sequence[Pattern]) -> list[Cell]:
    """The cells that any pattern matches, in their own order. Every pattern must match one."""
    for pattern in patterns:
        if not any(pattern.matches(cell) for cell in cells):
            raise UsageError(f"No cell matches {pattern.text!r}. {_why_not(pattern, cells)}")
    return [cell for cell in cells if not patterns or any(pattern.matches(cell) for pattern in patterns)]


def _why_not(pattern: Pattern, cells: Sequence[Cell]) -> str:
    for axis, part in enumerate(pattern.parts):
        if left := [cell for cell in cells if pattern.matches_part(axis, cell.parts[axis])]:
            cells = left
            continue
        values = list(dict.fromkeys(cell.parts[axis] for cell in cells))
        missing = f"There is no {'device count' if AXES[axis] == 'devices' else AXES[axis]} {part!r}."
        for later in range(axis + 1, len(AXES)):
            if any(cell.parts[later] == (precision_name(part) if later == 2 else part) for cell in cells):
                return f"{missing} Did you mean {'/'.join([*pattern.parts[:axis], *'*' * (later - axis), part])!r}?"
        whole = [
            re.sub(r"(/\*)+$", "", "/".join([*pattern.parts[:axis], value, *pattern.parts[axis + 1 :]]))
            for value in nearest(part, values)
        ]
        return f"{missing} Did you mean {' or '.join(whole)}?" if whole else f"{missing} {suggest(part, values)}"
    return "The suites have no cells."
