"""What the container runtimes share: which image a suite gets, and what a worker sees inside it."""

import os
import posixpath
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainmatrix.base.errors import BuildError, MachineryError
from trainmatrix.base.files import digest
from trainmatrix.base.resources import IMAGES, KIT
from trainmatrix.base.text import some
from trainmatrix.planning.cuda import cuda_of_lock, image_problem, remedy, wheel_problem
from trainmatrix.runtimes import operators
from trainmatrix.runtimes.containers.specs import (
    BIN,
    OPERATORS,
    ContainerImage,
    ContainerSpec,
    Launcher,
    library_path,
    walk,
)
from trainmatrix.runtimes.interface import WORKER_ARGUMENTS, Environment, Origin, WorkerProcess, worker_variables
from trainmatrix.runtimes.interpreter import inheritable
from trainmatrix.stacks import pythons
from trainmatrix.stacks.additions import Adder
from trainmatrix.stacks.exports import Entry, Export, open_export
from trainmatrix.stacks.needs import Needs, Overrides, Progress, RuntimeOptions
from trainmatrix.stacks.pythons import Python
from trainmatrix.stacks.recipes import Recipes
from trainmatrix.stacks.targets import container_target
from trainmatrix.stacks.tools import Tools

_KIT_PARENT, _ADDITIONS = "/opt/kit", "/opt/kit-additions"
# How the engines say that an image lacks the program to start.
_ABSENT = r"(?i)[\s\"`']{}[\s\"`':].*(not found|no such file)"
_SHELL = ("sh", "-c", 'exec "$(command -v bash || echo sh)"')


@dataclass(frozen=True, kw_only=True)
class ContainerEnvironment:
    launcher: Launcher
    image: ContainerImage
    needs: Needs
    run: str
    # What its compiled operators depend on, from `operators.identity`. None if they are not kept.
    identity: str | None = None
    mounts: Sequence[Path] = ()
    shared: Path | None = None
    # Set for an image of the user's.
    python: Python | None = None
    overrides: Overrides = field(default_factory=Overrides)
    origin: Origin = field(default_factory=Origin)

    @property
    def name(self) -> str:
        return self.image.tag

    @property
    def image_digest(self) -> str:
        return self.image.id

    @property
    def built(self) -> bool:
        return self.image.built

    @contextmanager
    def worker(self, env: Mapping[str, str], gpus: Sequence[str], *, spans: bool = False) -> Iterator[WorkerProcess]:
        python = self.python.path if self.python else f"{BIN}/python"
        spec = self.container([python, *WORKER_ARGUMENTS], env, gpus)
        spec = replace(spec, spans=True, shared=self.shared) if spans else spec
        with operators.claim_store(self._identity_in(spec), spec.env) as store:
            if store and (variables := operators.store_variables(OPERATORS, {**self.image.variables, **spec.env})):
                spec = replace(spec, operators=store, env={**spec.env, **variables})
            with self.launcher.worker(spec) as process:
                yield process

    def _identity_in(self, spec: ContainerSpec) -> str | None:
        """A mount may bring a compiler, and mounts and the shared folder change the user who owns the operators."""
        mounted = operators.compilers(spec.env) if self.mounts else ""
        folders = [folder for folder in spec.folders.values() if self.needs.workdir.is_relative_to(folder)]
        own = operators.sources(self.needs.workdir, (file for folder in folders for file in walk(folder)))
        parts = (own, str(self.origin.additions), mounted, str(spec.has_own_files))
        return self.identity and digest(self.identity, *parts)

    def shell(self, env: Mapping[str, str], gpus: Sequence[str]) -> int:
        return self.launcher.shell(self.container(_SHELL, env, gpus, tty=sys.stdin.isatty()))

    def container(
        self, command: Sequence[str], env: Mapping[str, str], gpus: Sequence[str], *, tty: bool = False
    ) -> ContainerSpec:
        here, folders = self.needs.workdir, {f"{_KIT_PARENT}/{KIT.name}": KIT}
        # With mounts, the suite is at its own path too, so that a path relative to it leads to the same file.
        workdir = str(here) if self.mounts else f"/suites/{self.needs.suite}"
        if not any(here.is_relative_to(mount) for mount in self.mounts):
            folders[workdir] = here
        if self.origin.additions:
            folders[_ADDITIONS] = self.origin.additions
        if self.python:
            given, bin_folder = {**self.python.variables, **env}, posixpath.dirname(self.python.path)
        else:
            path = self.image.variables.get("PATH", os.defpath).removeprefix(BIN + os.pathsep)
            given, bin_folder = {"PATH": path, **library_path(self.image.variables), **env}, BIN
        additions = _ADDITIONS if self.origin.additions else None
        return ContainerSpec(
            image=self.image.file or self.image.id,
            command=command,
            run=self.run,
            folders=folders,
            mounts=[mount for mount in self.mounts if workdir not in folders or not mount.is_relative_to(here)],
            workdir=workdir,
            env=worker_variables(given, kit=_KIT_PARENT, bin_folder=bin_folder, additions=additions),
            gpus=gpus,
            tty=tty,
            foreign=self.python is not None,
        )


class ContainerRuntime(ABC):
    name: str

    def __init__(self, launcher: Launcher, options: RuntimeOptions, images: Path = IMAGES) -> None:
        self._launcher, self._options = launcher, options
        self._tools, self._held = Tools(), ExitStack()
        # The base image may bring a newer driver library than the machine's, so the driver is checked here.
        self._recipes = Recipes(replace(options, driver=None), self._tools, images)
        self._export = open_export(options)
        self._adder = Adder(self._recipes.packages, self._recipes.kit_pins, self._held, self._export)

    @abstractmethod
    def build(self, needs: Needs, progress: Progress) -> tuple[ContainerImage, Origin, Overrides]:
        """An image of our own making."""

    @abstractmethod
    def take(self, name: str, progress: Progress) -> tuple[ContainerImage, Origin]:
        """An image of the user's."""

    @abstractmethod
    def load(self, export: Export, entry: Entry, progress: Progress) -> ContainerImage: ...

    def prepare(self, needs: Needs, progress: Progress) -> Environment:
        try:
            if needs.stack.image:
                return self._as_it_is(needs, needs.stack.image, progress)
            if not self._export:
                image, origin, overrides = self.build(needs, progress)
            else:
                entry = self._export.entry(needs)
                image, origin, overrides = self._exported(self._export, entry, progress), Origin(), entry.overrides
                self._require_runnable(needs, entry.lock, image)
        except OSError as error:
            raise MachineryError(f"cannot make the image of {needs.suite}: {error}") from error
        return replace(self._environment(image, needs), overrides=overrides, origin=origin)

    def cancel(self) -> None:
        self._tools.cancel()

    def close(self) -> None:
        self.cancel()
        self._launcher.close()
        self._held.close()

    def _environment(self, image: ContainerImage, needs: Needs) -> ContainerEnvironment:
        options = self._options
        return ContainerEnvironment(
            launcher=self._launcher,
            image=image,
            needs=needs,
            run=options.run,
            # An Apptainer sandbox is a folder, which may change and keep its name.
            identity=None if os.path.isdir(image.file) else operators.identity(options, self.name, image.id),
            mounts=options.mounts,
            shared=options.shared,
        )

    def _exported(self, export: Export, entry: Entry, progress: Progress) -> ContainerImage:
        if not entry.image:
            raise BuildError(f"the export in {export.folder} has wheels and no image for it; use --runtime venv")
        return self.load(export, entry, progress)

    def _require_runnable(self, needs: Needs, lock: Sequence[str], image: ContainerImage) -> None:
        hardware = self._options.hardware
        if why := wheel_problem(cuda_of_lock(lock), hardware, image.variables):
            raise BuildError(f"a package of {needs.suite} {why}; {remedy(hardware, contained=True)}")

    def _as_it_is(self, needs: Needs, name: str, progress: Progress) -> Environment:
        if self._export and "://" in name:
            raise BuildError(f"--from asks no registry, and {name} is in one. Make a SIF of it, and give that")
        named = needs.stack.python
        if self._export and not needs.stack.image_is_file:
            entry = self._export.entry(needs)
            image, origin, named = self._exported(self._export, entry, progress), Origin(), entry.interpreter
        else:
            image, origin = self.take(name, progress)
        if why := image_problem(image.variables, self._options.hardware):
            raise BuildError(f"the image {name} {why}")
        python, *others = self._pythons_of(replace(image, tag=name), needs.frameworks or ("torch",), named)
        target = container_target(python.identity, python.version, python.machine, python.glibc)
        added = self._adder.beside(python, target, needs, progress)
        kept, dropped = inheritable(python.variables, "The image's")
        notes = [*added.overrides.notes, *dropped]
        if others:
            notes.append(
                f"Cells ran on {python.path} of {name}. For {some([each.path for each in others])}, give --python."
            )
        if image.entrypoint:
            notes.append(f"The entrypoint of {name} was not run. Give variables that it sets with --env.")
        return replace(
            self._environment(replace(image, tag=name, built=added.built), needs),
            # A container cannot be told to unset a variable, and these count only when they have a value.
            python=replace(python, variables={**dict.fromkeys(python.variables, ""), **kept}),
            overrides=replace(added.overrides, notes=tuple(notes)),
            origin=replace(origin, target=target, additions=added.folder, interpreter=python.path),
        )

    def _pythons_of(self, image: ContainerImage, modules: Sequence[str], named: str | None) -> list[Python]:
        """The one to use, and then the others that have packages and might have been meant."""
        if named:
            path = named if posixpath.basename(named).startswith("python") else posixpath.join(named, "bin/python")
            commands = [pythons.question(path, modules)]
        else:
            # An image with no shell can still have a Python on its PATH.
            commands = [pythons.search(modules), *(pythons.question(name, modules) for name in ("python3", "python"))]
        for command in commands:
            if found := self.ask(image, command):
                python = pythons.choose(found, modules, [*image.entrypoint, *image.command])
                pythons.require_recent(python.version, f"{python.path} in the image {image.tag}")
                equal = [each for each in found if each is not python and len(each.modules) == len(python.modules)]
                return [python, *(each for each in equal if each.packages.keys() - {"pip", "setuptools", "wheel"})]
        if named:
            raise BuildError(f"the image {image.tag} has no Python at {named}")
        raise BuildError(
            f"the image {image.tag} has no Python on its PATH, nor where conda and venvs usually are. "
            "If it has one elsewhere, name that with --python"
        )

    def ask(self, image: ContainerImage, command: Sequence[str]) -> list[Python]:
        """The Pythons that answer a question inside the image."""
        spec = ContainerSpec(
            image=image.file or image.id, command=command, run=self._options.run, folders={}, env={}, foreign=True
        )
        try:
            with self._launcher.worker(spec) as process:
                found = pythons.answers(process.lines(), f"the image {image.tag}")
                ending, log = process.ending(), process.log().strip()
        except MachineryError as error:
            # It may be this image's fault alone, such as a USER that it lacks.
            raise BuildError(f"the image {image.tag} does not start: {error}") from error
        if not found and ending.code and not re.search(_ABSENT.format(re.escape(command[0])), log):
            raise BuildError(
                "\n  ".join([f"the image {image.tag} does not start: it {ending}", *log.splitlines()[-3:]])
            )
        return found
