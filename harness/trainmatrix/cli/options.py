"""Gives each command the options that `Settings` declares for it."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from trainmatrix.config.settings import OPTIONS, Option, Settings

# The settings that were given on the command line, for `load_settings`.
Flags = dict[str, Any]
# The type that typer converts a value to, by the value's name in the help. Any other value stays text.
_KINDS = {None: bool, "N": int, "SECONDS": float, "PERCENT": float, "DIR": Path}


def chooses_runtime(settings: Settings) -> bool:
    """Whether it is only an engine's answer that decides the runtime."""
    return (
        settings.runtime == "auto"
        and not settings.export
        and not any(one.as_it_is or one.interpreter for one in settings.stacks)
    )


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """The function that typer calls for a command. A command that takes settings gets them as its `flags`."""
    own = dict(inspect.signature(command).parameters)
    if own.pop("flags", None) is None:
        return command
    taken = {name: option for name, (_, option) in OPTIONS.items() if command.__name__ in option.commands.split()}

    @wraps(command)
    def call(**given: Any) -> None:
        command(flags={name: given.pop(name) for name in taken}, **given)

    parameters = [*own.values(), *(_parameter(name, option) for name, option in taken.items())]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def _parameter(name: str, option: Option) -> inspect.Parameter:
    default, words = Settings.model_fields[name].default, option.usage.split()
    repeatable = isinstance(default, tuple | dict)
    metavar = None if isinstance(default, bool) else words.pop()
    item: Any = _KINDS.get(metavar, str)
    kind: Any = list[item] if repeatable else item
    text = f"{option.help} Repeatable." if repeatable and words else option.help
    declared = (typer.Option if words else typer.Argument)(
        *words, metavar=metavar, help=text, rich_help_panel=option.panel
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, declared]
    )
