"""The stacks that a run's settings, or a suite's file, ask for."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from trainmatrix.base.errors import UsageError
from trainmatrix.config.tables import FilePath, Table, Text, as_list, as_text, as_variables, must

_VERSION = re.compile(r"\d+(\.\d+){1,2}")
_RELATIVE = re.compile(r"(?:^|(?<=[\s@]))(?=\.\.?(?:[/\[]|$))")


@dataclass(frozen=True, kw_only=True)
class Stack:
    """One choice of packages for the suites. If it has a name, that is its cells' value of the `stack` axis."""

    name: str = ""
    overrides: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # A container image of the user's.
    image: str | None = None
    # A version or an interpreter. Beside `image`, it is an interpreter in that image.
    python: str | None = None
    # A requirements file, in place of the locks.
    requirements: Path | None = None

    @property
    def python_version(self) -> str | None:
        return self.python if self.python and _VERSION.fullmatch(self.python) else None

    @property
    def interpreter(self) -> str | None:
        """An interpreter of this machine."""
        return None if self.image or self.python_version else self.python

    @property
    def image_is_file(self) -> bool:
        """Whether only Apptainer can take the image."""
        return bool(self.image and re.search(r"\.(sif|simg|tar)$|^[./~]|://", self.image))

    @property
    def as_it_is(self) -> bool:
        """Whether it exists already, and nothing may be installed into it."""
        return bool(self.image or self.interpreter) and not self.requirements

    @property
    def brings_packages(self) -> bool:
        """Whether its packages are the user's, so that no lock applies and a framework may be absent."""
        return self.as_it_is or bool(self.requirements)


def _overrides(given: object) -> tuple[str, ...]:
    """A repeated override keeps its last position, since the last override of a package wins."""
    return tuple(reversed(dict.fromkeys(map(as_text, reversed(as_list(given))))))


def _env(given: object) -> dict[str, str]:
    if isinstance(given, Mapping):
        return as_variables(given)
    pairs = [str(item).partition("=") for item in as_list(given)]
    for number, (_, equals, _) in enumerate(pairs, 1):
        if not equals:
            # The text is not repeated, since it may be a secret that lost its name.
            raise ValueError(f"takes NAME=VALUE, but its value number {number} has no '='.")
    return as_variables({name: value for name, _, value in pairs})


Overrides = Annotated[tuple[str, ...], BeforeValidator(_overrides), Field(alias="with")]
Env = Annotated[dict[str, str], BeforeValidator(_env)]
Versions = Annotated[
    Text,
    must(
        re.compile(r"[\w.-]+=(latest|\d[\w.+!-]*)(,(latest|\d[\w.+!-]*))*").fullmatch,
        "must be a package and its versions, such as torch=2.15.0,2.16.0; not {!r}.",
    ),
]


def _python(given: object) -> str:
    if isinstance(given, float):
        raise ValueError('must be in quotes, as in "3.10", since TOML reads 3.10 as 3.1.')
    return as_text(given)


Python = Annotated[str, BeforeValidator(_python)]


class StackTable(Table):
    image: Text | None = None
    python: Python | None = None
    requirements: FilePath | None = None
    overrides: Overrides = ()
    env: Env = {}

    def placed(self, folder: Path) -> Self:
        """With its relative paths starting at `folder`."""
        stack = Stack(image=self.image, python=self.python, requirements=self.requirements)
        overrides = tuple(_RELATIVE.sub(lambda _: f"{folder}/", text, 1) for text in self.overrides)
        return self.replace(overrides=overrides, **absolute_paths(stack, folder))


def absolute_paths(stack: Stack, folder: Path) -> dict[str, Any]:
    """The stack's `image`, `python` and `requirements`, with those that are paths starting at `folder`."""

    def placed(path: str | None, is_path: object) -> str | None:
        return os.path.abspath(folder / os.path.expanduser(path)) if path and is_path else path

    here = stack.interpreter and ("/" in stack.interpreter or os.path.isdir(folder / stack.interpreter))
    return {
        "image": placed(stack.image, stack.image_is_file and "://" not in str(stack.image)),
        "python": placed(stack.python, here),
        "requirements": stack.requirements and folder / stack.requirements,
    }


def _stack_names(tables: object) -> object:
    if not isinstance(tables, Mapping):
        raise ValueError("must be tables: [stack.NAME], then its `image`, `python`, `requirements`, `with` or `env`.")
    if bad := [name for name in tables if not re.fullmatch(r"\w[\w.-]{0,59}", name, re.ASCII)]:
        raise ValueError(f"has {bad[0]!r}. A stack's name has up to 60 letters, digits, dots, - and _.")
    if len({name.lower() for name in tables}) < len(tables):
        raise ValueError("has names that differ only in letter case, which no pattern could tell apart. Rename one.")
    return tables


Stacks = Annotated[dict[str, StackTable], BeforeValidator(_stack_names)]


def stacks_of(common: Stack, tables: Mapping[str, StackTable], versions: str | None) -> tuple[Stack, ...]:
    """The first is the baseline. What is `common` holds for all, unless a stack says otherwise."""
    if versions:
        package, _, listed = versions.partition("=")
        tables = {
            f"{package}-{version}".replace("+", "-"): StackTable.model_validate(
                {"with": package if version == "latest" else f"{package}=={version}"}
            )
            for version in listed.split(",")
        }
    stacks = [_on_top(common, name, table) for name, table in tables.items()]
    # An --image that every table replaces would be ignored, so it replaces the tables.
    if not stacks or (common.brings_packages and not any(_source(one) == _source(common) for one in stacks)):
        stacks = [common]
    for stack in stacks:
        _require_one_source(stack)
    return tuple(stacks)


def _source(stack: Stack) -> object:
    return stack.image, stack.interpreter, stack.requirements


def _on_top(common: Stack, name: str, table: StackTable) -> Stack:
    own = Stack(image=table.image, python=table.python, requirements=table.requirements)
    base = own if own.brings_packages else common
    python = table.python or base.python or (common.python_version if not base.image else None)
    overrides = _overrides([*common.overrides, *table.overrides])
    return replace(base, name=name, python=python, overrides=overrides, env={**common.env, **table.env})


def _require_one_source(stack: Stack) -> None:
    who = f"The stack {stack.name}" if stack.name else "The run"
    if stack.image and stack.requirements:
        raise UsageError(
            f"{who} has both an image and requirements, and each says what its packages are. "
            "Give one. To install the requirements on top of an image, name that as --base-image."
        )
    if stack.image and stack.python_version:
        raise UsageError(
            f"{who} has an image, which is taken with its own Python, and also Python {stack.python}. "
            "To choose among the image's interpreters, give the path of one."
        )
