"""Building the chain of images that ends in a recipe. Each tag is a hash of its inputs, its parent's tag among them."""

import os
import re
import shutil
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from trainmatrix.errors import BuildError, MachineryError
from trainmatrix.runtimes.base import Progress, RuntimeOptions
from trainmatrix.runtimes.cache import building, digest, using
from trainmatrix.runtimes.cuda import cuda_release, default_base_image, driver_problem
from trainmatrix.runtimes.engine import IMAGE_LABEL, Engine, image_variables, inspect_image
from trainmatrix.runtimes.images import significant_lines
from trainmatrix.runtimes.network import Network, find_network
from trainmatrix.runtimes.recipes import Recipe, Recipes
from trainmatrix.runtimes.tools import ToolFailedError, Tools

_SCRIPT = "network.sh"
_STEP_PREFIX = re.compile(r"^#\d+ (\d+\.\d+ )?")


@dataclass(frozen=True, kw_only=True)
class BuiltImage:
    tag: str
    id: str
    path: str
    built: bool


class Builder:
    def __init__(self, engine: Engine, options: RuntimeOptions, tools: Tools, recipes: Recipes, images: Path) -> None:
        self._engine = engine
        self._options = options
        self._tools = tools
        self._recipes = recipes
        self._images = images
        self._base = options.base_image or default_base_image(cuda_release(options.cuda))
        # What failed once in a run is not tried again for each suite that stands on it.
        self._failures: dict[str, BuildError] = {}
        self._pulling = threading.Lock()
        self._held = ExitStack()

    def close(self) -> None:
        self._held.close()

    def system(self, progress: Progress) -> BuiltImage:
        """The base image with Python, compilers and uv."""
        base = self._pull(progress)
        scripts = [line for name in ("Dockerfile", _SCRIPT) for line in self._lines(name)]
        tag = f"trainmatrix/system:{digest(base, *scripts)}"
        return self._ensure(tag, self._base, None, progress)

    def image(self, recipe: Recipe, progress: Progress) -> BuiltImage:
        if recipe.parent is None:
            parent = self.system(progress)
        else:
            parent = self.image(self._recipes.of_image(recipe.parent), progress)
        name = re.sub(r"[^a-z0-9]+", "-", recipe.name.lower()).strip("-") or "image"
        return self._ensure(f"trainmatrix/{name}:{digest(parent.tag, *recipe.lock)}", parent.tag, recipe, progress)

    def _lines(self, name: str) -> tuple[str, ...]:
        return significant_lines((self._images / name).read_text())

    def _pull(self, progress: Progress) -> str:
        if not self._options.base_image:
            self._check_driver(cuda_release(self._options.cuda))
        with self._pulling:
            found = inspect_image(self._engine, self._base)
            if found is None and self._base not in self._failures:
                try:
                    self._tools.run(f"pulling the base image {self._base}", ["docker", "pull", self._base], progress)
                except ToolFailedError as error:
                    self._failures[self._base] = BuildError(f"{error}\n  Name another one with --base-image.")
                found = inspect_image(self._engine, self._base)
        if found is None:
            raise self._failures.get(self._base) or BuildError(f"the base image {self._base} is gone")
        self._check_driver(image_variables(found).get("CUDA_VERSION"))
        return found["Id"]

    def _check_driver(self, cuda: str | None) -> None:
        if self._options.accelerator == "cuda" and (why := driver_problem(self._options.driver, cuda)):
            raise MachineryError(f"the image {self._base} {why}; upgrade the driver, or choose an older --cuda")

    def _ensure(self, tag: str, parent: str, recipe: Recipe | None, progress: Progress) -> BuiltImage:
        self._held.enter_context(using(tag))
        found, built = inspect_image(self._engine, tag), False
        if found is None:
            with building(tag, progress, self._tools.cancelled):
                if tag in self._failures:
                    raise self._failures[tag]
                if built := inspect_image(self._engine, tag) is None:
                    try:
                        self._build(tag, parent, recipe, progress)
                    except BuildError as error:
                        # Raises if the engine has gone, which is the machinery's failure and not this image's.
                        inspect_image(self._engine, parent)
                        self._failures[tag] = error
                        raise
                found = inspect_image(self._engine, tag)
        if found is None:
            raise BuildError(f"{tag} was built, but the engine does not have it; is DOCKER_HOST the same engine?")
        return BuiltImage(tag=tag, id=found["Id"], path=image_variables(found).get("PATH", os.defpath), built=built)

    def _build(self, tag: str, parent: str, recipe: Recipe | None, progress: Progress) -> None:
        progress(f"building {tag}")
        # `docker build` is buildx with the engine's own builder, the only one that can see the parent image.
        command = ["docker", "build", "--progress=plain", "--tag", tag, "--label", f"{IMAGE_LABEL}={tag}"]
        # The host's network, because that is where a proxy or mirror can be reached from.
        command += ["--network=host", "--build-arg", f"PARENT={parent}", "--target", "packages" if recipe else "system"]
        secrets, variables = _secrets(recipe.network if recipe else find_network(os.environ))
        with recipe.staged() if recipe else tempfile.TemporaryDirectory(prefix="trainmatrix-") as context:
            for name in ("Dockerfile", _SCRIPT):
                shutil.copyfile(self._images / name, Path(context, name))
            try:
                self._tools.run(
                    f"building {tag}",
                    [*command, *secrets, context],
                    lambda line: progress(_STEP_PREFIX.sub("", line)),
                    env=variables,
                )
            except ToolFailedError as error:
                # BuildKit ends by quoting the Dockerfile; the cause is what the failing step printed.
                printed = [
                    line[found.end() :] for line in error.output if (found := _STEP_PREFIX.match(line)) and found[1]
                ]
                raise ToolFailedError(f"building {tag}", printed or error.output) from error


def _secrets(network: Network) -> tuple[list[str], dict[str, str]]:
    """The flags that hand over the secrets, and the environment that holds the one which is no file."""
    variables = {name: value for name, value in os.environ.items() if name != "BUILDX_BUILDER"}
    variables |= {"DOCKER_BUILDKIT": "1", "TRAINMATRIX_NETWORK": network.script() or ":"}
    flags = ["--secret", "id=network,env=TRAINMATRIX_NETWORK"]
    for name, path in ("ca", network.certificates), ("netrc", network.netrc):
        if path:
            quoted = f"src={path}".replace('"', '""')  # the flag is a line of CSV
            flags += ["--secret", f'id={name},"{quoted}"']
    return flags, variables
