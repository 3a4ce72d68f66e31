"""How a suite's requirements and a run's overrides bear on an image's lock."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from trainmatrix.base.secrets import mask_urls
from trainmatrix.stacks.images import Image, name_of, pinned_version
from trainmatrix.stacks.needs import Overrides
from trainmatrix.stacks.requirements import Published, Wanted
from trainmatrix.stacks.resolver import Resolver
from trainmatrix.stacks.sources import Source
from trainmatrix.stacks.targets import Target

Package = Published | Source


@dataclass(frozen=True, kw_only=True)
class Asked:
    """A requirement or an override: as it was given, as it was understood, and the package that it turned out to be."""

    text: str
    wanted: Wanted
    package: Package
    name: str


@dataclass(frozen=True, kw_only=True)
class Locked:
    """An image's packages for one run. `renames` gives those whose GPU build has another name."""

    image: Image
    pins: tuple[str, ...]
    renames: Mapping[str, str]

    def renamed(self, line: str) -> str:
        requirement = by_version(line)
        if requirement is None:
            return line
        requirement.name = self.renames.get(name_of(line), requirement.name)
        return str(requirement)

    def slot(self, name: str) -> str:
        """A package and its GPU build take the same place in an environment."""
        return self.renames.get(name, name)


def last_of_each(overrides: Sequence[Asked], slot_of: Callable[[str], str] = str) -> tuple[list[Asked], Overrides]:
    """The overrides that take effect, which are the last of each package, and the account of that choice."""
    winners = {slot_of(each.name): each for each in overrides}
    displaced, notes = [], []
    for each in overrides:
        winner = winners[slot_of(each.name)]
        if each is not winner:
            displaced += [each.text] if each.text != winner.text else []
            notes.append(f"--with names {each.name} more than once: {winner.text} is used in place of {each.text}.")
    # Only a release from an index is exchanged for its GPU build.
    packages = {slot if by_version(line_of(each.package)) else each.name: each.text for slot, each in winners.items()}
    return list(winners.values()), Overrides(
        packages=packages,
        displaced=tuple(dict.fromkeys(displaced)),
        notes=tuple(dict.fromkeys(map(mask_urls, notes))),
    )


def resolve_on_image(resolver: Resolver, locked: Locked, own: Sequence[Asked], overrides: Sequence[Asked]) -> str:
    """An override displaces whatever else names its package, but for the extras that were asked of it."""
    displacing = {locked.slot(each.name): each for each in overrides}
    lines = [locked.renamed(line_of(each.package)) for each in overrides]
    named = [(name_of(line), line) for line in locked.image.requirements]
    for name, line in [*named, *((each.name, line_of(each.package)) for each in own)]:
        if locked.slot(name) not in displacing:
            lines.append(locked.renamed(line))
        elif (requirement := by_version(line)) and requirement.extras:
            lines.append(locked.renamed(f"{name}[{','.join(requirement.extras)}]"))
    prefer = [pin for pin in map(locked.renamed, locked.pins) if name_of(pin) not in displacing]
    kept = {*map(locked.slot, locked.image.keep)}
    return resolver.resolve(lines, prefer=prefer, keep=[pin for pin in prefer if name_of(pin) in kept])


def moved_pins(locked: Locked, lock: Sequence[str], target: Target, named: Collection[str]) -> list[str]:
    """Each pin that `lock` has at another version though nothing named it, as "torch from 2.9.0 to 2.8.0"."""

    def versions(lines: Sequence[str]) -> dict[str, str | None]:
        pins = [line for line in lines if (each := by_version(line)) and target.meets(each.marker)]
        return {locked.slot(name_of(pin)): pinned_version(pin) for pin in pins}

    before, after = versions(locked.pins), versions(lock)
    moved = {name for name in before.keys() & after.keys() if before[name] != after[name]}
    moved -= {*map(locked.slot, named)}
    frameworks = {*map(locked.slot, locked.image.keep)}
    in_order = sorted(moved, key=lambda name: (name not in frameworks, name))
    return [f"{name} from {before[name]} to {after[name]}" for name in in_order]


def pins_of(lock: Sequence[str]) -> dict[str, str]:
    """The version of each package that a lock takes from an index."""
    return {name_of(line): version for line in lock if by_version(line) and (version := pinned_version(line))}


def line_of(package: Package) -> str:
    return package.text if isinstance(package, Published) else f"{package.path}{package.extras}"


def by_version(line: str) -> Requirement | None:
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        return None
    return None if requirement.url else requirement


def floats(wanted: Wanted) -> bool:
    """An override without an exact version means the newest that fits, which may be another one tomorrow."""
    return isinstance(wanted, Published) and not (by_version(wanted.text) and pinned_version(wanted.text))


def satisfied(wanted: Wanted, image: Image, cuda: str | None) -> bool:
    requirement = by_version(wanted.text) if isinstance(wanted, Published) else None
    if requirement is None:
        return False
    name = canonicalize_name(requirement.name)
    extras = {extra for line in image.requirements if name_of(line) == name for extra in Requirement(line).extras}
    # A pin with a marker may not apply here.
    versions = [pinned_version(pin) for pin in image.lock(cuda) if name_of(pin) == name and ";" not in pin]
    return requirement.extras <= extras and any(each and each in requirement.specifier for each in versions)
