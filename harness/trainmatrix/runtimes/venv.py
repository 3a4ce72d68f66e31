"""A uv virtual environment for each lock, kept between runs.

Each is built in a folder of its own, and gets its name, a symbolic link, only once it is whole.
"""

import os
import platform
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from trainmatrix.base.errors import BuildError, MachineryError
from trainmatrix.base.files import digest
from trainmatrix.base.resources import IMAGES
from trainmatrix.planning.cuda import cuda_of_lock, require_runnable
from trainmatrix.runtimes import operators
from trainmatrix.runtimes.interface import Environment, Origin
from trainmatrix.runtimes.interpreter import LocalEnvironment, inheritable
from trainmatrix.runtimes.path import find_interpreter
from trainmatrix.stacks.cache import building, cache_folder, using
from trainmatrix.stacks.exports import WHEELS, Export, open_export
from trainmatrix.stacks.images import LOCK
from trainmatrix.stacks.needs import Needs, Progress, RuntimeOptions
from trainmatrix.stacks.packages import Recipe
from trainmatrix.stacks.recipes import Recipes
from trainmatrix.stacks.targets import Target, host_target, interpreter_target, version_target
from trainmatrix.stacks.tools import ToolFailedError, Tools

FOLDER = "environments"

_MANY_FILES = 3000
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX")


class VenvRuntime:
    name = "venv"

    def __init__(self, options: RuntimeOptions, images: Path = IMAGES) -> None:
        self._options, self._tools = options, Tools()
        self._recipes = Recipes(options, self._tools, images)
        self._export = open_export(options)
        self._held = ExitStack()

    def prepare(self, needs: Needs, progress: Progress) -> Environment:
        try:
            if self._export:
                target, recipe = self._exported(self._export, needs)
            else:
                target = self._target(needs)
                recipe = self._recipes.of_suite(needs, target, progress)
            link = cache_folder(FOLDER) / f"{recipe.name}-{digest(target.name, *recipe.lock)}"
            self._held.enter_context(using(link.name))
            with building(link.name, progress, self._tools.cancelled):
                built = not (link / "bin/python").exists()
                if built:
                    self._build(recipe, target, link, progress)
            folder = link.resolve()
        except OSError as error:
            raise MachineryError(f"cannot make the environment of {needs.suite}: {error}") from error
        inherited, notes = inheritable(
            {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        )
        return LocalEnvironment(
            name=link.name,
            built=built,
            python=folder / "bin/python",
            bin_folder=folder / "bin",
            directory=needs.workdir,
            inherited={**inherited, "VIRTUAL_ENV": str(folder)},
            identity=operators.identity(self._options, str(folder)),
            overrides=replace(recipe.overrides, notes=(*recipe.overrides.notes, *notes)),
            origin=Origin(recipe=recipe, target=target),
        )

    def _target(self, needs: Needs, version: str | None = None) -> Target:
        if needs.stack.interpreter:
            return interpreter_target(find_interpreter(needs.stack.interpreter))
        if version := version or needs.stack.python_version:
            return (
                host_target(None)
                if f"{platform.python_version()}.".startswith(f"{version}.")
                else version_target(version)
            )
        return host_target(None if needs.stack.requirements else self._recipes.image_of(needs))

    def _exported(self, export: Export, needs: Needs) -> tuple[Target, Recipe]:
        entry, options = export.entry(needs), export.options
        if entry.image:
            raise BuildError(f"the export in {export.folder} has an image for it, and no wheels; leave out --runtime")
        if options.accelerator == "cuda" and (brought := cuda_of_lock(entry.lock)):
            require_runnable(f"a package of {needs.suite}", brought, options.driver, options.gpus)
        lines = [(export.folder / line).as_uri() if line.endswith(".whl") else line for line in entry.lock]
        return self._target(needs, entry.python), Recipe(
            name=needs.image or "export",
            parent=None,
            lock=("--no-index", f"--find-links {(export.folder / WHEELS).as_uri()}", *lines),
            network=self._recipes.packages.network.with_variables({"UV_OFFLINE": "1"}),
            overrides=entry.overrides,
        )

    def cancel(self) -> None:
        self._tools.cancel()

    def close(self) -> None:
        self.cancel()
        self._held.close()

    def _build(self, recipe: Recipe, target: Target, link: Path, progress: Progress) -> None:
        link.unlink(missing_ok=True)
        for abandoned in link.parent.glob(f"{link.name}.*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{link.name}.", dir=link.parent))
        try:
            with recipe.staged() as staged:
                create = ["venv", "--quiet", "--no-project", "--python", target.interpreter, str(folder)]
                self._tools.uv(
                    f"creating the environment with Python {target.python}", create, progress, recipe.network, staged
                )
                install = ["pip", "sync", "--no-sources", "--python", str(folder / "bin/python"), LOCK]
                install += [] if "UV_LINK_MODE" in os.environ else ["--link-mode", "hardlink"]
                self._tools.uv("installing the packages", install, progress, recipe.network, staged)
            with ExitStack() as turn:
                # Large environments compile one at a time, so that each can link the bytecode of the one before it.
                if _borrow(folder, target) > _MANY_FILES:
                    turn.enter_context(building("bytecode", progress, self._tools.cancelled))
                    _borrow(folder, target)
                self._compile(folder, progress)
                link.symlink_to(folder.name)
        finally:
            if not link.is_symlink() and not self._tools.cancelled.is_set():
                shutil.rmtree(folder, ignore_errors=True)

    def _compile(self, folder: Path, progress: Progress) -> None:
        progress("compiling bytecode")
        # Large packages ship a few files in another Python's syntax, which nothing imports.
        with suppress(ToolFailedError):
            command = [str(folder / "bin/python"), "-I", "-m", "compileall", "-qq", "-j0", str(folder / "lib")]
            self._tools.run("compiling bytecode", command)


def _borrow(folder: Path, target: Target) -> int:
    packages = f"lib/python{target.python}/site-packages"
    whole = [each for each in folder.parent.iterdir() if each.is_symlink()]
    tag = f"{target.markers['implementation_name']}-{target.python.replace('.', '')}"
    return borrow_bytecode(folder / packages, [each / packages for each in whole], tag)


def borrow_bytecode(packages: Path, others: Sequence[Path], tag: str) -> int:
    """Link the bytecode of each source file that is the very same file in another site-packages.

    uv hardlinks from its cache, so most are. Python corrects the file name inside bytecode as it loads it.
    `tag` names the interpreter, as "cpython-313" does. Returns how many files are still to be compiled.
    """
    missing = 0
    lenders = {str(packages): [str(other) for other in others]}
    for folder, folders, files in os.walk(packages):
        here = lenders.pop(folder)
        folders[:] = [name for name in folders if name != "__pycache__"]
        for name in folders:
            lenders[os.path.join(folder, name)] = [path for each in here if os.path.isdir(path := f"{each}/{name}")]
        for name in files:
            if name.endswith(".py"):
                compiled = f"__pycache__/{name[:-3]}.{tag}.pyc"
                there = os.path.exists(f"{folder}/{compiled}")
                missing += not (there or any(_link_bytecode(folder, lender, name, compiled) for lender in here))
    return missing


def _link_bytecode(folder: str, lender: str, name: str, compiled: str) -> bool:
    with suppress(OSError):
        if os.path.samefile(f"{folder}/{name}", f"{lender}/{name}"):
            os.makedirs(f"{folder}/__pycache__", exist_ok=True)
            os.link(f"{lender}/{compiled}", f"{folder}/{compiled}")
            return True
    return False
