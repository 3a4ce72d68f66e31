"""An interpreter of the user's, taken as it is: the one that --python names, or else the python of the PATH."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from trainmatrix.base.errors import BuildError
from trainmatrix.base.resources import IMAGES
from trainmatrix.base.text import first_line
from trainmatrix.runtimes import operators
from trainmatrix.runtimes.interface import Origin
from trainmatrix.runtimes.interpreter import CurrentRuntime, LocalEnvironment
from trainmatrix.stacks import pythons
from trainmatrix.stacks.additions import Adder
from trainmatrix.stacks.exports import open_export
from trainmatrix.stacks.needs import Needs, Progress, RuntimeOptions
from trainmatrix.stacks.pythons import Python
from trainmatrix.stacks.recipes import Recipes
from trainmatrix.stacks.targets import interpreter_target
from trainmatrix.stacks.tools import Tools
from trainmatrix_kit.wire.protocol import SCRIPT_PYTHON

_ANSWER_SECONDS = 120


def find_interpreter(named: str | None) -> Python:
    """`named` is an interpreter, a command, or an environment's folder. Links stay, since a venv's python is one."""
    given = os.path.expanduser(named or "")
    choices = [os.path.join(given, "bin/python"), given] if named else ["python", "python3"]
    if not (found := next(filter(None, map(shutil.which, choices)), None)):
        raise BuildError(
            f"there is no interpreter at {named}"
            if named
            else "there is no python on the PATH. Activate your environment"
        )
    path = os.path.abspath(found)
    try:
        done = subprocess.run(
            pythons.question(path, ()),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ANSWER_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        why = error.strerror if isinstance(error, OSError) else f"it did not answer in {_ANSWER_SECONDS} s"
        raise BuildError(f"{path} does not start as Python: {why}") from error
    if not (answers := pythons.answers(done.stdout.splitlines(), path)):
        raise BuildError(
            f"{path} does not start as Python: {first_line(os.fsdecode(done.stderr)) or 'it gave no answer'}"
        )
    pythons.require_recent(answers[0].version, path)
    return answers[0]


class PathRuntime(CurrentRuntime):
    name = "path"

    def __init__(self, options: RuntimeOptions, images: Path = IMAGES) -> None:
        super().__init__(options)
        self._tools, self._held = Tools(), ExitStack()
        recipes = Recipes(options, self._tools, images)
        self._adder = Adder(recipes.packages, recipes.kit_pins, self._held, open_export(options))

    def prepare(self, needs: Needs, progress: Progress) -> LocalEnvironment:
        python, own = find_interpreter(needs.stack.interpreter), super().prepare(needs, progress)
        target = interpreter_target(python)
        own = replace(own, name=python.path, bin_folder=Path(python.path).parent, origin=Origin(target=target))
        own = replace(own, identity=operators.identity(self._options, python.identity))
        if needs.script and not needs.overrides and not needs.requirements:
            # The worker stays on this interpreter, so the script's needs nothing but torch.
            return replace(own, inherited={**own.inherited, SCRIPT_PYTHON: python.path})
        added = self._adder.beside(python, target, needs, progress)
        return replace(
            own,
            built=added.built,
            identity=operators.identity(self._options, python.identity, str(added.folder)),
            python=Path(python.path),
            overrides=replace(added.overrides, notes=(*added.overrides.notes, *own.overrides.notes)),
            origin=Origin(target=target, additions=added.folder),
        )

    def cancel(self) -> None:
        self._tools.cancel()

    def close(self) -> None:
        self.cancel()
        self._held.close()
