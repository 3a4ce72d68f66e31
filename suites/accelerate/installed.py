"""What the installed packages can do, so that an old release is offered only the options that it has."""

import importlib
from collections.abc import Iterable
from dataclasses import fields

from accelerate import utils

from trainmatrix_kit import Trait

#: The classes that take the tables of `Trait.options`.
_TAKERS = {
    "accumulation": utils.GradientAccumulationPlugin,
    "ddp": utils.DistributedDataParallelKwargs,
    "fsdp": utils.FullyShardedDataParallelPlugin,
    "loader": utils.DataLoaderConfiguration,
}


def lacks(table: str, argument: str) -> bool:
    return argument not in {field.name for field in fields(_TAKERS[table])}


def unknown_options(offered: Iterable[Trait]) -> dict[Trait, str]:
    return {
        trait: f"this release has no {argument}"
        for trait in offered
        for table in _TAKERS
        for argument in trait.options.get(table, ())
        if lacks(table, argument)
    }


def without_package(module: str, trait: Trait) -> dict[Trait, str]:
    """The trait with the reason to decline it, if the module that it needs does not import."""
    try:
        importlib.import_module(module)
    except Exception as error:
        return {trait: f"{module} does not import: {error}"}
    return {}
