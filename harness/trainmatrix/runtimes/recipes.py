"""From a suite's needs and the run's overrides to the exact packages that a runtime must install."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainmatrix.errors import BuildError, MachineryError, UsageError
from trainmatrix.runtimes.base import Needs, Progress, RuntimeOptions
from trainmatrix.runtimes.cache import cache_folder, digest
from trainmatrix.runtimes.cuda import cuda_of_lock, cuda_release, driver_problem
from trainmatrix.runtimes.images import BASE, LOCK, CudaVariant, Image, image_names, load_image, name_of
from trainmatrix.runtimes.network import Network, find_network
from trainmatrix.runtimes.overrides import Package, floats, line_of, resolve_on_image, satisfied
from trainmatrix.runtimes.requirements import Git, Local, Published, Wanted, parse_requirement
from trainmatrix.runtimes.resolver import Resolver
from trainmatrix.runtimes.sources import Source, git_source, local_source
from trainmatrix.runtimes.tools import Tools


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`parent` is the image that already has most of `lock`."""

    name: str
    parent: Image | None
    lock: tuple[str, ...]
    network: Network
    sources: tuple[Source, ...] = ()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A folder with the lock and all that it names."""
        with _staged(self.sources) as folder:
            (folder / LOCK).write_text("".join(f"{line}\n" for line in self.lock))
            yield folder


@dataclass(frozen=True, kw_only=True)
class Target:
    """What to resolve for. `flags` is asked only when something must be resolved, as it may start a container."""

    name: str
    flags: Callable[[], Sequence[str]]


class Recipes:
    def __init__(self, options: RuntimeOptions, tools: Tools, images: Path) -> None:
        self._options = options
        self._tools = tools
        self._images = images
        self._network = find_network(os.environ)
        self._overrides = [parse_requirement(text, Path.cwd()) for text in options.overrides]
        # A branch is read once, so that all suites of a run get the same commit.
        self._fetched: dict[Git, Source] = {}
        self._fetching = threading.Lock()

    def of_image(self, image: Image) -> Recipe:
        return Recipe(name=image.name, parent=image.parent, lock=image.lock(), network=self._network)

    def of_suite(self, needs: Needs, target: Target, progress: Progress) -> Recipe:
        try:
            wanted = [parse_requirement(text, needs.directory) for text in needs.requirements]
        except UsageError as error:
            raise BuildError(f"{needs.directory / 'suite.toml'}: {error}") from error
        image = load_image(self._images, needs.image) if needs.image else self._nearest_image(wanted)
        variant = image.cuda if self._options.accelerator == "cuda" else None
        locked = all(satisfied(each, image) for each in [*wanted, *self._overrides])
        if locked and not variant and not any(map(floats, self._overrides)):
            recipe = self.of_image(image)
        else:
            recipe = self._extend(image, variant, needs, wanted, target, progress)
        if self._options.accelerator == "cuda" and (
            why := driver_problem(self._options.driver, cuda_of_lock(recipe.lock))
        ):
            raise BuildError(
                f"a package of {needs.suite} {why}; upgrade the driver, or choose a build for an older CUDA with --with"
            )
        return recipe

    def _nearest_image(self, wanted: Sequence[Wanted]) -> Image:
        """The largest image that holds only what was asked for, so that naming a framework shares its layer."""
        base = load_image(self._images, BASE)
        best = base
        for name in image_names(self._images) if wanted else ():
            image = load_image(self._images, name)
            if not (image.folder / LOCK).exists():
                continue
            asked = {name_of(each.text) for each in wanted if isinstance(each, Published) and satisfied(each, image)}
            adds = {*map(name_of, image.requirements)} - {*map(name_of, base.requirements)}
            if adds <= asked and len(image.requirements) > len(best.requirements):
                best = image
        return best

    def _extend(
        self,
        image: Image,
        variant: CudaVariant | None,
        needs: Needs,
        wanted: Sequence[Wanted],
        target: Target,
        progress: Progress,
    ) -> Recipe:
        network = self._network.with_index(self._index_of(variant, image)) if variant else self._network
        own = [self._package(each, needs, progress) for each in wanted]
        overrides = [self._package(each, needs, progress) for each in self._overrides]
        sources = tuple(dict.fromkeys(each for each in [*own, *overrides] if isinstance(each, Source)))
        inputs = [target.name, repr(variant), *image.lock(), *image.requirements, *image.keep]
        saved = cache_folder("resolved") / digest(*inputs, *map(line_of, own), "--with", *map(line_of, overrides))
        if saved.exists() and not any(map(floats, self._overrides)):
            lock = saved.read_text()
        else:
            progress("resolving the requirements")
            with _staged(sources) as folder:
                resolver = Resolver(tools=self._tools, network=network, folder=folder, target=target.flags())
                lock = resolve_on_image(resolver, image, variant.replace if variant else {}, own, overrides)
            if "://" not in lock:  # a URL may hold credentials, and what it points at may change
                _save(saved, lock)
        parent = image
        while variant and parent.cuda and parent.parent:
            parent = parent.parent
        used = tuple(source for source in sources if source.path in lock)
        return Recipe(name=image.name, parent=parent, lock=tuple(lock.splitlines()), network=network, sources=used)

    def _index_of(self, variant: CudaVariant, image: Image) -> str:
        if url := os.environ.get(variant.index_variable):
            return url
        hint = variant.hint(cuda_release(self._options.cuda))
        raise BuildError(
            f"on CUDA the {image.name} image needs {', '.join(variant.replace.values())}, which only its makers' index "
            f"has; set {variant.index_variable} to {hint}"
        )

    def _package(self, wanted: Wanted, needs: Needs, progress: Progress) -> Package:
        if isinstance(wanted, Local):
            return local_source(wanted, needs.directory)
        if isinstance(wanted, Git):
            with self._fetching:
                if wanted not in self._fetched:
                    self._fetched[wanted] = git_source(wanted, self._tools, progress)
                return self._fetched[wanted]
        return wanted


@contextmanager
def _staged(sources: Sequence[Source]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="trainmatrix-", ignore_cleanup_errors=True) as name:
        try:
            for source in sources:
                source.copy_into(Path(name))
        except OSError as error:
            raise MachineryError(f"cannot copy a package into {name}: {error}") from error
        yield Path(name)


def _save(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)
