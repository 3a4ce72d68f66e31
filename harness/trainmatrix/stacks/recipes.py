"""From a suite's needs and the run's overrides to the exact packages that a runtime must install."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trainmatrix.base.errors import BuildError
from trainmatrix.base.files import digest, write_atomically
from trainmatrix.base.secrets import mask_urls
from trainmatrix.planning.cuda import cuda_of_lock, cuda_release, require_runnable
from trainmatrix.stacks.cache import cache_folder
from trainmatrix.stacks.frozen import frozen_recipe
from trainmatrix.stacks.images import BASE, CudaVariant, Image, image_names, load_image, name_of
from trainmatrix.stacks.needs import Needs, Progress, RuntimeOptions
from trainmatrix.stacks.overrides import (
    Asked,
    Locked,
    floats,
    last_of_each,
    line_of,
    moved_pins,
    resolve_on_image,
    satisfied,
)
from trainmatrix.stacks.packages import Packages, Recipe, sources_of
from trainmatrix.stacks.requirements import Published, Wanted, is_project
from trainmatrix.stacks.targets import Target, require_cuda_build, require_wheels
from trainmatrix.stacks.tools import ToolFailedError, Tools


class Recipes:
    def __init__(self, options: RuntimeOptions, tools: Tools, images: Path) -> None:
        self._options = options
        self._images = images
        self._cuda = cuda_release(options.cuda)
        self.packages = Packages(tools)
        self._network = self.packages.network

    @property
    def kit_pins(self) -> tuple[str, ...]:
        """The releases of pytest and NumPy that are preferred for a user's own stack."""
        return load_image(self._images, BASE).lock()

    def of_image(self, image: Image) -> Recipe:
        return Recipe(name=image.name, parent=image.parent, lock=image.lock(self._cuda), network=self._network)

    def image_of(self, needs: Needs) -> Image:
        """The image that a suite starts from."""
        if needs.image:
            return load_image(self._images, needs.image)
        return self._nearest_image([wanted for _, wanted in needs.parsed_requirements()])

    def of_suite(self, needs: Needs, target: Target, progress: Progress) -> Recipe:
        if needs.stack.requirements:
            recipe = frozen_recipe(self.packages, needs, target, self.kit_pins, progress)
        else:
            recipe = self._of_locks(needs, target, progress)
        notes = [*self._surprises(needs.parsed_overrides(), target), *recipe.overrides.notes]
        if self._options.accelerator == "cuda" and (brought := cuda_of_lock(recipe.lock)):
            require_runnable(f"a package of {needs.suite}", brought, self._options.driver, self._options.gpus)
            if self._options.cuda and brought.split(".")[0] != self._cuda.split(".")[0]:
                notes.append(f"The packages bring CUDA {brought}, although --cuda is {self._options.cuda}.")
        return replace(recipe, overrides=replace(recipe.overrides, notes=tuple(notes)))

    def _of_locks(self, needs: Needs, target: Target, progress: Progress) -> Recipe:
        image, on_gpus = self.image_of(needs), self._options.accelerator == "cuda"
        variant = image.cuda if on_gpus else None
        locked = Locked(image=image, pins=image.lock(self._cuda), renames=variant.replace if variant else {})
        own = self.packages.asked(needs.parsed_requirements(), needs, target, progress)
        given = self.packages.asked(needs.parsed_overrides(), needs, target, progress)
        overrides, account = last_of_each(given, locked.slot)
        changes = [each for each in [*own, *overrides] if not satisfied(each.wanted, image, self._cuda)]
        slots = {locked.slot(each.name) for each in changes}
        replaced = {name for name in map(name_of, locked.pins) if locked.slot(name) in slots}
        require_wheels(image, target, replaced)
        if on_gpus:
            require_cuda_build(image, target, self._cuda, replaced)
        if changes or variant or any(floats(each.wanted) for each in overrides):
            recipe = self._extend(locked, variant, own, overrides, target, progress)
        else:
            recipe = self.of_image(image)
        notes = [*account.notes]
        named = {each.name for each in [*changes, *overrides]}
        if overrides and (moved := moved_pins(locked, recipe.lock, target, named)):
            also = any(each in changes and each.name not in account.packages for each in own)
            cause = "--with and the suite's requirements" if also else "--with"
            notes.append(f"{cause} also moved {', '.join(moved)}.")
        return replace(recipe, overrides=replace(account, notes=tuple(notes)))

    def _surprises(self, given: Sequence[tuple[str, Wanted]], target: Target) -> Iterator[str]:
        """The overrides that do not mean what they may seem to."""
        for text, wanted in given:
            if not target.meets(wanted.marker):
                where = f"Python {target.python} on {target.platform}"
                yield mask_urls(f"--with {text} is not used, because its marker is false for {where}.")
            elif isinstance(wanted, Published) and is_project(Path(wanted.text)):
                yield f"--with {text} is the index's package. For the folder of that name, give --with ./{text}."

    def _nearest_image(self, wanted: Sequence[Wanted]) -> Image:
        """The largest image that holds only what was asked for, so that naming a framework shares its layer."""
        base = load_image(self._images, BASE)
        best = base
        # What has a marker may not be wanted here.
        certain = [each for each in wanted if isinstance(each, Published) and not each.marker]
        for name in image_names(self._images) if certain else ():
            image = load_image(self._images, name)
            if not image.lock_file(self._cuda).exists():
                continue
            asked = {name_of(each.text) for each in certain if satisfied(each, image, self._cuda)}
            adds = {*map(name_of, image.requirements)} - {*map(name_of, base.requirements)}
            if adds <= asked and len(image.requirements) > len(best.requirements):
                best = image
        return best

    def _extend(
        self,
        locked: Locked,
        variant: CudaVariant | None,
        own: Sequence[Asked],
        overrides: Sequence[Asked],
        target: Target,
        progress: Progress,
    ) -> Recipe:
        newest = max((gpu.capability for gpu in self._options.gpus), default=0.0)
        image, index = locked.image, variant.index(self._cuda, newest) if variant else ""
        network = self._network.with_index(index) if variant else self._network
        packages = [each.package for each in [*own, *overrides]]
        sources = sources_of([*own, *overrides])
        # Each of a maker's indexes has another build under the same version, so the index is part of what is built.
        origin = mask_urls(index)
        inputs = [target.name, repr(locked.renames), origin, *locked.pins, *image.requirements, *image.keep]
        saved = cache_folder("resolved") / digest(*inputs, str(len(own)), *map(line_of, packages))
        if saved.exists() and not any(floats(each.wanted) for each in overrides):
            lock = saved.read_text()
        else:
            progress("resolving the requirements")
            try:
                with self.packages.resolver(sources, network, target) as resolver:
                    lock = resolve_on_image(resolver, locked, own, overrides)
            except ToolFailedError as error:
                if not variant:
                    raise
                builds = ", ".join(variant.replace.values())
                raise BuildError(
                    f"{error}\n  {builds} was looked for at {origin}; {variant.index_variable} names another index."
                ) from error
            if "://" not in lock:  # a URL may hold credentials, and what it points at may change
                write_atomically(saved, lock.encode())
        parent = image
        while variant and parent.cuda and parent.parent:
            parent = parent.parent
        used = tuple(source for source in sources if source.path in lock)
        lines = (*lock.splitlines(), *([f"# index {digest(origin)}"] if variant else []))
        indexes = (index,) if variant else ()
        return Recipe(name=image.name, parent=parent, lock=lines, network=network, sources=used, indexes=indexes)
