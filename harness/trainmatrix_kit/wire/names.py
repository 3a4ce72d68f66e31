"""Cell names, the patterns that select cells, and the globs that select checks. The host and the ranks share them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

#: The axes that every cell has, in the order in which its name gives them.
AXES = ("suite", "strategy", "precision", "devices")
#: The further axes that trainmatrix itself gives values to.
STACK, NODES, FAULT = "stack", "nodes", "fault"
AXIS_NAME = "[a-z][a-z0-9_-]*"

_FURTHER = rf"(?:\+{AXIS_NAME}=[^+/]+)*"
_NAME = re.compile(rf"([^/]+)/([^/]+)/([^/]+)/([1-9][0-9]{{0,5}})({_FURTHER})")
_PATTERN = re.compile(rf"(.*?)({_FURTHER})", re.DOTALL)
PRECISION_ALIASES = {
    **dict.fromkeys(("float32", "f32", "32", "float", "single"), "fp32"),
    **dict.fromkeys(("tensorfloat32", "tfloat32"), "tf32"),
    **dict.fromkeys(("bfloat16",), "bf16"),
    **dict.fromkeys(("float16", "f16", "16", "half"), "fp16"),
}


def precision_name(written: str) -> str:
    return PRECISION_ALIASES.get(written.lower(), written.lower())


def axis_variable(axis: str) -> str:
    return f"TRAINMATRIX_AXIS_{axis.upper().replace('-', '_')}"


def _pairs(suffix: str) -> tuple[tuple[str, str], ...]:
    return tuple((axis, value) for axis, _, value in (pair.partition("=") for pair in suffix.split("+")[1:]))


@dataclass(frozen=True, order=True, slots=True)
class CellName:
    """One point of the matrix. Its `id` is `suite/strategy/precision/devices`, then `+axis=value` for further axes."""

    suite: str
    strategy: str
    precision: str
    devices: int
    #: The further axes with their values, in alphabetical order.
    further: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "CellName | None":
        """None for any other text, such as the name of another tool's JUnit suite."""
        found = _NAME.fullmatch(text)
        return cls(found[1], found[2], found[3], int(found[4]), _pairs(found[5])) if found else None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "CellName":
        """`fields` is what `dataclasses.asdict` gave, after it has travelled as JSON."""
        return cls(**{**fields, "further": tuple(map(tuple, fields["further"]))})

    @property
    def id(self) -> str:
        return f"{self.suite}/{self.strategy}/{self.precision}/{self.devices}{self.suffix}"

    @property
    def suffix(self) -> str:
        return "".join(f"+{axis}={value}" for axis, value in self.further)

    @property
    def axes(self) -> dict[str, str]:
        """The further axes."""
        return dict(self.further)

    @property
    def values(self) -> dict[str, str]:
        """Every axis, in the order of the name."""
        return dict(zip(AXES, (self.suite, self.strategy, self.precision, str(self.devices)), strict=True)) | self.axes

    @property
    def nodes(self) -> int:
        count = self.axes.get(NODES, "")
        return int(count) if count.isdecimal() else 1

    def on_nodes(self, count: int) -> "CellName":
        """The same cell, spread over this many nodes. On one, it lacks that axis."""
        return self.with_axis(NODES, str(count) if count > 1 else None)

    @property
    def build(self) -> str:
        """The suite and the stack, as in `torch` or `torch+stack=next`. Cells that share it share a worker."""
        return f"{self.suite}+{STACK}={self.axes[STACK]}" if STACK in self.axes else self.suite

    def with_axis(self, axis: str, value: str | None) -> "CellName":
        """The same cell with this value of a further axis. With no value, the cell lacks that axis."""
        axes = {**self.axes, axis: value}
        return replace(self, further=tuple((name, given) for name in sorted(axes) if (given := axes[name])))

    def variables(self) -> dict[str, str]:
        """The environment variables that tell a test which cell it is in."""
        return {
            "TRAINMATRIX_CELL": self.id,
            "TRAINMATRIX_STRATEGY": self.strategy,
            "TRAINMATRIX_PRECISION": self.precision,
            "TRAINMATRIX_DEVICES": str(self.devices),
            **{axis_variable(axis): value for axis, value in self.further},
        }


@dataclass(frozen=True)
class CellPattern:
    """A cell name with globs. Letter case does not matter, and an axis that it does not name may have any value."""

    text: str = field(compare=False)
    #: Each axis with its glob: first the four of `AXES`, then the further axes that the pattern names.
    globs: tuple[tuple[str, str], ...]
    #: The same text read with no further axis, because a strategy may itself be called `a+b=c`.
    plain: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: object) -> "CellPattern":
        """Raises ValueError for what is not a pattern."""
        if not isinstance(text, str) or not text.strip() or text.strip().rstrip("/").count("/") >= len(AXES):
            raise ValueError(f"{text!r} is not a pattern: write {'/'.join(AXES)}, with * for any part.")
        written = text.strip().rstrip("/").lower()
        found = _PATTERN.fullmatch(written)
        assert found
        return cls(text, _globs(found[1]) + _pairs(found[2]), _globs(written) if found[2] else ())

    def matches(self, cell: CellName) -> bool:
        # A cell on one node lacks that axis, so `+nodes=*` means the others. `+nodes=1` still finds it.
        values = ({NODES: "1"} if (NODES, "1") in self.globs else {}) | cell.values
        readings = filter(None, (self.globs, self.plain))
        return any(all(glob_matches(glob, values.get(axis)) for axis, glob in globs) for globs in readings)


def _globs(written: str) -> tuple[tuple[str, str], ...]:
    suite, strategy, precision, devices = [part.strip() or "*" for part in [*written.split("/"), "", "", ""][:4]]
    return tuple(zip(AXES, (suite, strategy, precision_name(precision), devices), strict=True))


def glob_matches(glob: str, value: str | None) -> bool:
    """`value` is None for an axis that the cell lacks."""
    return value is not None and (glob in ("*", value.lower()) or fnmatchcase(value.lower(), glob))


def check_matches(name: str, globs: Sequence[str]) -> bool:
    """A check matches by its whole name, or without its class or its parameters."""
    bare = name.partition("[")[0]
    spellings = {name, bare, bare.rpartition("::")[2]}
    return any(glob == spelling or fnmatchcase(spelling, glob) for glob in globs for spelling in spellings)
