"""The runtimes whose engine keeps and builds images: Docker and Podman."""

import json
from dataclasses import replace
from pathlib import Path

from trainmatrix.base.errors import BuildError, MachineryError
from trainmatrix.base.files import digest, write_atomically
from trainmatrix.base.resources import IMAGES
from trainmatrix.runtimes.containers.attached import DockerLauncher
from trainmatrix.runtimes.containers.building import ImageBuilder
from trainmatrix.runtimes.containers.engine import Engine, connect
from trainmatrix.runtimes.containers.podman import Podman
from trainmatrix.runtimes.containers.runtime import ContainerRuntime
from trainmatrix.runtimes.containers.specs import BIN, ContainerImage, Launcher
from trainmatrix.runtimes.interface import Origin, Store
from trainmatrix.stacks import pythons
from trainmatrix.stacks.cache import building, cache_folder, using
from trainmatrix.stacks.exports import ARCHIVE, Entry, Export
from trainmatrix.stacks.needs import Needs, Overrides, Progress, RuntimeOptions
from trainmatrix.stacks.pythons import Python
from trainmatrix.stacks.targets import container_target

_FRAMEWORKS = ("torch", "paddlepaddle", "paddlepaddle-gpu", "deepspeed", "accelerate", "transformers", "lightning")


class EngineRuntime(ContainerRuntime):
    def __init__(self, store: Store, launcher: Launcher, options: RuntimeOptions, images: Path) -> None:
        super().__init__(launcher, options, images)
        self._store = store
        self._builder = ImageBuilder(store, options, self._tools, self._recipes, images)
        self._held.callback(self._builder.close)

    def build(self, needs: Needs, progress: Progress) -> tuple[ContainerImage, Origin, Overrides]:
        if version := needs.stack.python_version:
            pythons.require_recent(version, "--python")
        system = self._builder.system(progress, version)
        if not (found := self._remembered(system, pythons.question(f"{BIN}/python", ()))):
            raise BuildError(f"Python does not start in {system.tag}")
        # Requirements are resolved on this machine, for the image's Python.
        target = container_target(system.tag, found[0].version, found[0].machine, found[0].glibc)
        recipe = self._recipes.of_suite(needs, target, progress)
        self._require_runnable(needs, recipe.lock, system)
        warnings = self._ignored_frameworks(progress)
        image = self._builder.image(recipe, progress, version)
        origin = replace(self._origin(image), recipe=recipe, target=target, base_image=self._builder.base)
        return image, origin, replace(recipe.overrides, notes=(*warnings, *recipe.overrides.notes))

    def take(self, name: str, progress: Progress) -> tuple[ContainerImage, Origin]:
        image = self._builder.pulled(name, progress)
        return image, self._origin(image)

    def load(self, export: Export, entry: Entry, progress: Progress) -> ContainerImage:
        assert entry.image
        self._held.enter_context(using(entry.image))
        with building(str(export.folder), progress, self._tools.cancelled):
            if loaded := self._store.inspect(entry.image) is None:
                progress(f"loading {export.folder / ARCHIVE}")
                command = [*self._store.command, "load", "--input", str(export.folder / ARCHIVE)]
                self._tools.run(f"loading {export.folder / ARCHIVE}", command, progress, env=self._store.environ)
        if (found := self._store.inspect(entry.image)) is None:
            raise BuildError(f"{export.folder / ARCHIVE} does not hold {entry.image}. Export again")
        return ContainerImage.of(entry.image, found, built=loaded)

    def _origin(self, image: ContainerImage) -> Origin:
        return Origin(image=image.tag, image_id=image.id, variables=image.variables, store=self._store)

    def _ignored_frameworks(self, progress: Progress) -> list[str]:
        if not (base := self._options.base_image):
            return []
        try:
            found = self._remembered(self._builder.pulled(base, progress), pythons.search(()))
        except BuildError:  # A base need not start as it is, since the build makes its own user.
            return []
        held = {
            f"{name} {each.packages[name]}": None for each in found for name in _FRAMEWORKS if name in each.packages
        }
        if not held:
            return []
        warning = f"--base-image {base} has {', '.join(held)}, which no cell uses. To test that, give --image {base}."
        progress(warning)
        return [warning]

    def _remembered(self, image: ContainerImage, command: list[str]) -> list[Python]:
        """An image is asked only once."""
        saved = cache_folder("resolved") / digest(image.id, *command)
        if not saved.exists():
            write_atomically(saved, json.dumps([vars(python) for python in self.ask(image, command)]).encode())
        return [Python(**fields) for fields in json.loads(saved.read_bytes())]


class DockerRuntime(EngineRuntime):
    name = "docker"

    def __init__(self, engine: Engine, options: RuntimeOptions, images: Path = IMAGES) -> None:
        if options.accelerator == "cuda" and engine.drops_gpus:
            raise MachineryError(
                f"Podman {engine.version} cannot hand GPUs to containers through Docker's API; upgrade to 5.4, or use "
                "--runtime podman"
            )
        super().__init__(engine, DockerLauncher(engine), options, images)


class PodmanRuntime(EngineRuntime):
    name = "podman"

    def __init__(self, options: RuntimeOptions, images: Path = IMAGES) -> None:
        podman = Podman()
        super().__init__(podman, podman, options, images)


def open_docker(options: RuntimeOptions) -> DockerRuntime:
    return DockerRuntime(connect(), options)
