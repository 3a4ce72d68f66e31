"""How a suite's requirements and a run's overrides bear on an image's lock."""

from collections.abc import Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from trainmatrix.runtimes.images import Image, name_of, pinned_version
from trainmatrix.runtimes.requirements import Published, Wanted
from trainmatrix.runtimes.resolver import Resolver
from trainmatrix.runtimes.sources import Source

Package = Published | Source


def resolve_on_image(
    resolver: Resolver, image: Image, renames: dict[str, str], own: Sequence[Package], overrides: Sequence[Package]
) -> str:
    """An override displaces whatever else names its package, but for the extras that were asked of it."""

    def renamed(line: str) -> str:
        requirement = _by_version(line)
        if requirement is None:
            return line
        requirement.name = renames.get(name_of(line), requirement.name)
        return str(requirement)

    displacing = {resolver.name_of(line): line for line in (renamed(line_of(each)) for each in overrides)}
    lines = list(displacing.values())
    for line in map(renamed, [*image.requirements, *map(line_of, own)]):
        if not displacing or resolver.name_of(line) not in displacing:
            lines.append(line)
        elif (requirement := _by_version(line)) and requirement.extras:
            lines.append(f"{requirement.name}[{','.join(requirement.extras)}]")
    prefer = [pin for pin in map(renamed, image.lock()) if name_of(pin) not in displacing]
    kept = {renames.get(name, name) for name in image.keep}
    return resolver.resolve(lines, prefer=prefer, keep=[pin for pin in prefer if name_of(pin) in kept])


def line_of(package: Package) -> str:
    return package.text if isinstance(package, Published) else f"{package.path}{package.extras}"


def _by_version(line: str) -> Requirement | None:
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        return None
    return None if requirement.url else requirement


def floats(wanted: Wanted) -> bool:
    """An override without an exact version means the newest that fits, which may be another one tomorrow."""
    return isinstance(wanted, Published) and not (_by_version(wanted.text) and pinned_version(wanted.text))


def satisfied(wanted: Wanted, image: Image) -> bool:
    requirement = _by_version(wanted.text) if isinstance(wanted, Published) else None
    if requirement is None:
        return False
    name = canonicalize_name(requirement.name)
    extras = {extra for line in image.requirements if name_of(line) == name for extra in Requirement(line).extras}
    # A pin with a marker may not apply here.
    versions = [pinned_version(pin) for pin in image.lock() if name_of(pin) == name and ";" not in pin]
    return requirement.extras <= extras and any(each and each in requirement.specifier for each in versions)
