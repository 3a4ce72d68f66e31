"""The stacks that a run's settings ask for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BeforeValidator, Field

from trainmatrix.config.tables import Table, Text, as_list, as_text, as_variables, must


@dataclass(frozen=True, kw_only=True)
class Stack:
    """One choice of packages for the suites. If it has a name, that is its cells' value of the `stack` axis."""

    name: str = ""
    overrides: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)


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


class StackTable(Table):
    overrides: Overrides = ()
    env: Env = {}


def _stack_names(tables: object) -> object:
    if not isinstance(tables, Mapping):
        raise ValueError("must be tables: [stack.NAME], then its `with` and `env`.")
    if bad := [name for name in tables if not re.fullmatch(r"\w[\w.-]{0,59}", name, re.ASCII)]:
        raise ValueError(f"has {bad[0]!r}. A stack's name has up to 60 letters, digits, dots, - and _.")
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
    named = (
        Stack(name=name, overrides=_overrides([*common.overrides, *table.overrides]), env={**common.env, **table.env})
        for name, table in tables.items()
    )
    return tuple(named) or (common,)
