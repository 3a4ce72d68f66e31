"""released-bugs.toml: each bug, the releases that have and lack it, and the check that tells them apart."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

from packaging.requirements import Requirement
from packaging.version import Version
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trainmatrix.base.errors import UsageError
from trainmatrix.config.tables import BadKeyError, Several, Table, Text, as_list, as_variables, must, one_of, read_toml
from trainmatrix_kit.wire.names import CellName

TABLE = Path(__file__).parents[2] / "released-bugs.toml"
_HOW_IT_IS_CAUGHT = ("cell", "check", "message")


def _release(text: object) -> str:
    # As a number, 4.50 would silently become 4.5.
    if not isinstance(text, str):
        raise ValueError(f"must be a version in quotes, not {text!r}.")
    try:
        return str(Version(text))
    except ValueError:
        raise ValueError(f"is {text!r}, which is not a version.") from None


def _pin(text: str) -> str:
    try:
        return str(Requirement(text))
    except ValueError:
        raise ValueError(f'has {text!r}, which is not a requirement such as "torch==2.8.0".') from None


def _message(text: str) -> str:
    try:
        matches_anything = re.search(text, "")
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}.") from None
    if matches_anything:
        raise ValueError("matches an empty text, so it cannot tell this bug from another failure.")
    return text


def _variables(values: object) -> dict[str, str]:
    if not isinstance(values, dict):
        raise ValueError(f'must be a table such as {{ NAME = "value" }}, not {values!r}.')
    return as_variables(values)


def _shaped(pattern: str, problem: str) -> AfterValidator:
    return must(re.compile(pattern).fullmatch, problem)


_Release = Annotated[str, BeforeValidator(_release)]
_Pins = Several[Annotated[Text, AfterValidator(_pin)]]


class Bug(Table):
    description: Text
    link: Annotated[Text, _shaped(r"https://[^\s()]+[^\s()/]", "is {!r}. Give the address of the report or the fix.")]
    package: Annotated[Text, _shaped(r"[\w.-]+", "is {!r}. Give the name alone, and the version as fails.")]
    fails: _Release
    #: None while no release has a fix.
    passes: _Release | None = None
    #: For both releases. The next two add to it for one of them.
    pins: _Pins = ()
    fails_pins: _Pins = ()
    passes_pins: _Pins = ()
    env: Annotated[dict[str, str], BeforeValidator(_variables)] = Field(default_factory=dict)
    cell: Annotated[Text, must(CellName.parse, "is {!r}, which is not a cell such as torch/ddp/fp32/2.")] | None = None
    check: Annotated[Text, _shaped(r"\w+(\[[\w.+-]+\])?", "is {!r}, which is not the name of one check.")] | None = None
    message: Annotated[Text, AfterValidator(_message)] | None = None
    #: How a bug of the blind sample fared before anything was changed for it.
    sample: Annotated[str, one_of(("caught", "missed"))] | None = None
    #: What the suites lack, for a bug that no check catches.
    gap: Text | None = None

    @model_validator(mode="after")
    def _is_caught_or_has_a_gap(self) -> Self:
        for key in _HOW_IT_IS_CAUGHT:
            if self.gap and getattr(self, key):
                raise BadKeyError(key, "cannot go with gap, which is for a bug that no check catches.")
            if not self.gap and not getattr(self, key):
                raise BadKeyError(key, "is missing. If no check catches this bug, say what is lacking as gap.")
        if self.gap and self.sample != "missed":
            raise BadKeyError("gap", 'is for a bug of the blind sample, with sample = "missed".')
        if self.passes == self.fails:
            raise BadKeyError("passes", "is the release that fails. Leave it out if there is no fix.")
        if self.passes_pins and not self.passes:
            raise BadKeyError("passes_pins", "needs passes. A bug with no fix is replayed on the locked versions.")
        return self

    @property
    def name(self) -> str:
        """The package and the number of the report, as in `deepspeed#7718`."""
        return f"{self.package}#{self.link.rpartition('/')[2]}"


class _File(Table):
    bug: Annotated[tuple[Bug, ...], BeforeValidator(as_list)] = ()


def read_bugs(path: Path = TABLE) -> tuple[Bug, ...]:
    bugs = _File.read(read_toml(path), path).bug
    names = [bug.name for bug in bugs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{path}: {twice[0]} is there twice. Keep one row.")
    return bugs


def select(bugs: Sequence[Bug], words: Sequence[str]) -> list[Bug]:
    """The bugs that a check catches, and that have any of the words in their name, description, cell or check."""
    caught = [(bug, f"{bug.name} {bug.description} {bug.cell} {bug.check}".lower()) for bug in bugs if not bug.gap]
    for word in words:
        if not any(word.lower() in text for _, text in caught):
            raise UsageError(f"No bug that a check catches has {word!r} in its name, description, cell or check.")
    if not caught:
        raise UsageError("The table has no bug that a check catches.")
    return [bug for bug, text in caught if not words or any(word.lower() in text for word in words)]
