"""Building the chain of images that ends in a recipe. Each tag is a hash of its inputs, its parent's tag among them."""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from docker.auth import resolve_repository_name
from docker.errors import InvalidRepository

from trainmatrix.base.errors import BuildError, MachineryError
from trainmatrix.base.files import digest
from trainmatrix.planning.cuda import cuda_release, default_base_image, expected_variables, image_problem, remedy
from trainmatrix.runtimes.containers.engine import IMAGE_LABEL
from trainmatrix.runtimes.containers.specs import ContainerImage
from trainmatrix.runtimes.interface import Store
from trainmatrix.stacks.cache import building, using
from trainmatrix.stacks.images import significant_lines
from trainmatrix.stacks.indexes import Network, find_network
from trainmatrix.stacks.needs import Progress, RuntimeOptions
from trainmatrix.stacks.packages import Recipe
from trainmatrix.stacks.recipes import Recipes
from trainmatrix.stacks.tools import ToolFailedError, Tools

_SCRIPT = "network.sh"
_STEP_PREFIX = re.compile(r"^#\d+ (\d+\.\d+ )?")


@dataclass(frozen=True)
class _Step:
    # A stage of images/Dockerfile.
    stage: str
    recipe: Recipe | None = None
    python: str | None = None


class ImageBuilder:
    def __init__(self, engine: Store, options: RuntimeOptions, tools: Tools, recipes: Recipes, images: Path) -> None:
        self._engine = engine
        self._options = options
        self._tools = tools
        self._recipes = recipes
        self._images = images
        self.base = options.base_image or default_base_image(cuda_release(options.cuda), options.accelerator)
        # What failed once in a run is not tried again for each suite that is built on it.
        self._failures: dict[str, BuildError] = {}
        self._pulling = threading.Lock()
        self._held = ExitStack()

    def close(self) -> None:
        self._held.close()

    def system(self, progress: Progress, python: str | None = None) -> ContainerImage:
        """The base image with Python, compilers and uv. That Python is the base's own, or of this version."""
        if not self._options.base_image:
            self._check_driver(expected_variables(cuda_release(self._options.cuda)))
        try:
            base = self.pulled(self.base, progress)
        except BuildError as error:
            raise BuildError(f"{error}\n  Name another base image with --base-image.") from error
        self._check_driver(base.variables)
        scripts = [line for name in ("Dockerfile", _SCRIPT) for line in self._lines(name)]
        system = self._ensure(f"trainmatrix/system:{digest(base.id, *scripts)}", self.base, _Step("system"), progress)
        if not python:
            return system
        tag = f"trainmatrix/python{python}:{digest(system.tag)}"
        return self._ensure(tag, system.tag, _Step("python", python=python), progress)

    def image(self, recipe: Recipe, progress: Progress, python: str | None = None) -> ContainerImage:
        if recipe.parent is None:
            parent = self.system(progress, python)
        else:
            parent = self.image(self._recipes.of_image(recipe.parent), progress, python)
        name = re.sub(r"[^a-z0-9]+", "-", recipe.name.lower()).strip("-") or "image"
        tag = f"trainmatrix/{name}:{digest(parent.tag, *recipe.lock)}"
        return self._ensure(tag, parent.tag, _Step("packages", recipe=recipe), progress)

    def _lines(self, name: str) -> tuple[str, ...]:
        return significant_lines((self._images / name).read_text())

    def pulled(self, name: str, progress: Progress) -> ContainerImage:
        """An image that the engine has is never pulled again."""
        with self._pulling:
            found = self._engine.inspect(name)
            if found is None and name not in self._failures:
                progress(f"pulling {name}")
                try:
                    # Podman has no default registry.
                    command = [*self._engine.command, "pull", "--", "/".join(resolve_repository_name(name))]
                    self._tools.run(f"pulling {name}", command, progress, env=self._engine.environ)
                except (ToolFailedError, InvalidRepository) as error:
                    why = error.output[-1:] if isinstance(error, ToolFailedError) else [str(error)]
                    lack = f"there is no image {name} on this machine, and it cannot be pulled"
                    self._failures[name] = BuildError(": ".join([lack, *why]))
                found = self._engine.inspect(name)
        if found is None:
            raise self._failures.get(name) or BuildError(f"the image {name} is gone")
        return ContainerImage.of(name, found)

    def _check_driver(self, image: Mapping[str, str]) -> None:
        if why := image_problem(image, self._options.hardware):
            fix = remedy(self._options.hardware, contained=True, own_base=bool(self._options.base_image))
            raise MachineryError(f"the image {self.base} {why}; {fix}")

    def _ensure(self, tag: str, parent: str, step: _Step, progress: Progress) -> ContainerImage:
        self._held.enter_context(using(tag))
        found, built = self._engine.inspect(tag), False
        if found is None:
            with building(tag, progress, self._tools.cancelled):
                if tag in self._failures:
                    raise self._failures[tag]
                if built := self._engine.inspect(tag) is None:
                    try:
                        self._build(tag, parent, step, progress)
                    except BuildError as error:
                        # Raises if the engine has gone, which is the machinery's failure and not this image's.
                        self._engine.inspect(parent)
                        self._failures[tag] = error
                        raise
                found = self._engine.inspect(tag)
        if found is None:
            raise BuildError(f"{tag} was built, but the engine does not have it; is DOCKER_HOST the same engine?")
        return ContainerImage.of(tag, found, built=built)

    def _build(self, tag: str, parent: str, step: _Step, progress: Progress) -> None:
        recipe = step.recipe
        progress(f"building {tag}")
        command = [*self._engine.command, "build", "--tag", tag, "--label", f"{IMAGE_LABEL}={tag}"]
        command += ["--layers=false", *self._engine.limits] if self._engine.podman else ["--progress=plain"]
        # The host's network, because that is where a proxy or mirror can be reached from.
        command += ["--network=host", "--build-arg", f"PARENT={parent}", "--target", step.stage]
        command += ["--build-arg", f"PYTHON={step.python}"] if step.python else []
        with (
            _secrets(recipe.network if recipe else find_network(os.environ), self._engine) as (secrets, variables),
            recipe.staged() if recipe else tempfile.TemporaryDirectory(prefix="trainmatrix-") as context,
        ):
            # Only the engine's own builder can see the parent image. After `docker buildx install`, `docker build`
            # takes whichever builder the user has chosen, unless one is named.
            variables |= {"DOCKER_BUILDKIT": "1", "BUILDX_BUILDER": self._engine.context}
            for name in ("Dockerfile", _SCRIPT):
                shutil.copyfile(self._images / name, Path(context, name))
            try:
                self._tools.run(
                    f"building {tag}",
                    [*command, *secrets, context],
                    lambda line: progress(_STEP_PREFIX.sub("", line)),
                    env={**self._engine.environ, **variables},
                )
            except ToolFailedError as error:
                # BuildKit ends by quoting the Dockerfile; the cause is what the failing step printed.
                printed = [
                    line[found.end() :] for line in error.output if (found := _STEP_PREFIX.match(line)) and found[1]
                ]
                raise ToolFailedError(f"building {tag}", printed or error.output, error.code) from error


@contextmanager
def _secrets(network: Network, engine: Store) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The flags that hand over the secrets, and the variable that holds the one which is no file."""
    script = network.script() or ":"
    files = {name: path for name, path in (("ca", network.certificates), ("netrc", network.netrc)) if path}
    if not engine.podman:
        flags = ["--secret=id=network,env=TRAINMATRIX_NETWORK"]
        for name, path in files.items():
            quoted = f"src={path}".replace('"', '""')  # the flag is a line of CSV
            flags.append(f'--secret=id={name},"{quoted}"')
        yield flags, {"TRAINMATRIX_NETWORK": script}
        return
    # Podman's client sends only secrets that are files, and has no quoting for their paths.
    with tempfile.TemporaryDirectory(prefix="trainmatrix-") as folder:
        Path(folder, "network").write_text(script)
        for name, path in files.items():
            shutil.copyfile(path, Path(folder, name))
        yield [f"--secret=id={name},src={folder}/{name}" for name in ("network", *files)], {}
