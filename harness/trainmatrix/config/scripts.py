"""A user's own script as a suite."""

import re
from itertools import chain
from pathlib import Path

from trainmatrix.config.settings import Settings
from trainmatrix.config.suites import MAX_NAME, Suite, SuiteFile, find_suites


def suites_of(settings: Settings) -> list[Suite]:
    return [_script_suite(settings, settings.script)] if settings.script else find_suites(settings.suites)


def known_values(suite: Suite, settings: Settings) -> list[str]:
    """What a placeholder such as `{bf16:--bf16}` may ask for."""
    matrix, stacks = suite.matrix, [stack.name for stack in settings.stacks_for(suite) if stack.name]
    return [*matrix.strategy, *matrix.precision, *chain(*matrix.axes.values()), *stacks]


def _script_suite(settings: Settings, words: tuple[str, ...]) -> Suite:
    folder = Path.cwd()
    matrix = {"strategy": settings.strategy, "precision": settings.precision, "devices": settings.devices or (1, 2)}
    values = {"script": words, "matrix": {axis: given for axis, given in matrix.items() if given}}
    file = SuiteFile.read(values, "the command", context=folder)
    stem = words[1].rpartition(".")[2] if words[0] == "-m" else Path(words[0]).stem
    name = re.sub(r"[^\w.-]+", "-", stem, flags=re.ASCII).strip(".-")[:MAX_NAME] or "script"
    return Suite.model_construct(name=name, directory=folder, **dict(file))
