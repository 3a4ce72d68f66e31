"""The recipe for a stack that is a requirements file: its packages, and as few others as the kit needs."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainmatrix.base.errors import BuildError
from trainmatrix.base.files import digest, write_atomically
from trainmatrix.base.secrets import mask_urls
from trainmatrix.stacks.additions import KIT_NEEDS, PYTEST_FAMILY, describe_additions, lacking
from trainmatrix.stacks.cache import cache_folder
from trainmatrix.stacks.freezes import Freeze, read_freeze
from trainmatrix.stacks.images import name_of, pinned_version
from trainmatrix.stacks.indexes import Network
from trainmatrix.stacks.needs import Needs, Progress
from trainmatrix.stacks.overrides import Asked, by_version, floats, last_of_each, line_of, pins_of
from trainmatrix.stacks.packages import Packages, Recipe, sources_of
from trainmatrix.stacks.requirements import Local
from trainmatrix.stacks.resolver import UNSOLVABLE, Resolver
from trainmatrix.stacks.sources import Source, local_source
from trainmatrix.stacks.targets import Target
from trainmatrix.stacks.tools import ToolFailedError

NAME = "requirements"
_GPU_LIBRARY = re.compile(r"nvidia-|cuda-|(pytorch-)?triton")
_TORCH_BUILD = re.compile(r"torch\w*==[^+\s]+\+(cpu|cu\d+|rocm[\d.]+|xpu)\b")


def torch_indexes(lines: Sequence[str]) -> list[str]:
    """Where pins such as torch==2.8.0+cu128 come from. `pip freeze` does not say."""
    root = os.environ.get("TRAINMATRIX_TORCH_INDEX") or "https://download.pytorch.org/whl"
    return sorted({f"{root.rstrip('/')}/{found[1]}" for line in lines if (found := _TORCH_BUILD.match(line))})


def frozen_recipe(
    packages: Packages, needs: Needs, target: Target, prefer: Sequence[str], progress: Progress
) -> Recipe:
    """`prefer` holds the pins for what the kit needs."""
    assert needs.stack.requirements
    freeze = read_freeze(needs.stack.requirements)
    listed = packages.asked(freeze.entries, needs, target, progress)
    has = {each.name: pinned_version(line) if by_version(line := line_of(each.package)) else None for each in listed}
    overrides, account = last_of_each(packages.asked(needs.parsed_overrides(), needs, target, progress))
    own = packages.asked(needs.parsed_requirements(), needs, target, progress)
    wanted, own, notes = lacking(has, own, overrides, needs)
    # A pytest that is too old for the kit is replaced, with what it stands on.
    free = PYTEST_FAMILY if KIT_NEEDS["pytest"] in wanted and "pytest" in has else ()
    kept = [each for each in listed if each.name not in free]
    more = [*wanted, *(line_of(each.package) for each in [*own, *overrides])]
    asked = [*listed, *own, *overrides]
    indexes = [*filter(None, [freeze.index]), *freeze.extra_indexes]

    def solve(network: Network) -> tuple[str, ...]:
        inputs = [*(line_of(each.package) for each in kept), "", *more, *_options(freeze), *freeze.constraints, *prefer]
        saved = cache_folder("resolved") / digest(target.name, str(len(overrides)), _origin(network), *inputs)
        if saved.exists() and not freeze.links and not any(floats(each.wanted) for each in overrides):
            return tuple(saved.read_text().splitlines())
        progress(f"resolving {freeze.path}")
        with packages.resolver(sources_of(asked), network, target) as resolver:
            lock = _resolve(resolver, freeze, kept, more, {each.name for each in overrides}, prefer)
        if "://" not in lock:  # a URL may hold credentials, and what it points at may change
            write_atomically(saved, lock.encode())
        return tuple(lock.splitlines())

    network = _network(packages.network, freeze)
    try:
        try:
            lock = solve(network)
        except ToolFailedError as error:
            if error.code != UNSOLVABLE or not (makers := torch_indexes([*(each.text for each in listed), *more])):
                raise
            indexes += makers
            lock = solve(network := network.with_index(" ".join(makers)))
    except ToolFailedError as error:
        how = "does not solve" if error.code == UNSOLVABLE else "could not be resolved"
        tried = [f"It was also looked for at {mask_urls(' and '.join(indexes))}."] if indexes else []
        head = f"{freeze.path} {how} for Python {target.python} on {target.platform}:"
        raise BuildError("\n  ".join([head, *error.output[-25:], *tried])) from error

    pins = pins_of(lock)
    now = {each.name: "" for each in asked} | pins
    moved = {name for name, version in has.items() if version and name in pins and not _is(pins[name], version)}
    gone = sorted(
        name for name, version in has.items() if version and name not in pins and name not in account.packages
    )
    added = sorted(now.keys() - has.keys() | moved | account.packages.keys())
    if added:
        notes.append(f"Added to {freeze.path.name}: {describe_additions({name: now[name] for name in added}, has)}.")
    if gone:
        notes.append(f"Left out of {freeze.path.name}, since only a replaced package needed them: {', '.join(gone)}.")
    linked = _linked(freeze, pins, needs)
    lines = [*freeze.options, *(f"--find-links {Path(source.path).parent.as_posix()}" for source in linked)]
    lines += [_with_hashes(line, freeze, listed, added) for line in lock]
    return Recipe(
        name=NAME,
        parent=None,
        lock=(*lines, f"# index {_origin(network)}"),
        network=network,
        sources=(*(source for source in sources_of(asked) if source.path in "\n".join(lock)), *linked),
        overrides=replace(account, added=tuple(added), notes=(*account.notes, *notes)),
        indexes=tuple(indexes),
    )


def _is(version: str, pin: str) -> bool:
    return version in Requirement(f"any=={pin}").specifier


def _resolve(
    resolver: Resolver,
    freeze: Freeze,
    listed: Sequence[Asked],
    more: Sequence[str],
    replaced: Collection[str],
    prefer: Sequence[str],
) -> str:
    """With no override, every pin holds. With one, pins move where it demands. Constraints hold for all others."""
    options, lines = _options(freeze), [line_of(each.package) for each in listed]
    if not replaced:
        return resolver.compile([*options, *lines, *more], prefer, freeze.constraints)
    unneeded = set(replaced)
    # The override may be the very remedy for a file that does not solve.
    with suppress(ToolFailedError):
        unneeded = _only_for(replaced, resolver.dependents([*options, *lines]))
    pins, loose = [], []
    for each, line in zip(listed, lines, strict=True):
        requirement = by_version(line)
        if requirement and pinned_version(line) and each.name not in replaced:
            pins.append(line)
            line = f"{each.name}[{','.join(requirement.extras)}]"
        if each.name not in unneeded:
            loose.append(line)
    keep = [pin for pin in pins if name_of(pin) not in unneeded]
    limits = [line for line in freeze.constraints if not by_version(line) or name_of(line) not in unneeded]
    others = [pin for pin in prefer if name_of(pin) not in {*map(name_of, pins), *replaced}]
    return resolver.resolve([*options, *loose, *more], prefer=[*pins, *others], keep=keep, limits=limits)


def _only_for(replaced: Collection[str], dependents: Mapping[str, Collection[str]]) -> set[str]:
    """These packages, and the GPU libraries that nothing else needs. Those of two builds of torch would collide."""
    found = set(replaced)
    while more := {name for name, by in dependents.items() if by and found.issuperset(by)} - found:
        found |= more
    return {name for name in found if name in replaced or _GPU_LIBRARY.match(name)}


def _options(freeze: Freeze) -> list[str]:
    return [*freeze.options, *(f"--find-links {link.as_uri()}" for link in freeze.links if isinstance(link, Path))]


def _network(network: Network, freeze: Freeze) -> Network:
    """Addresses become variables, because they may hold credentials and a lock reaches the image's build context."""
    variables = {
        "UV_FIND_LINKS": ",".join(link for link in freeze.links if isinstance(link, str)),
        "UV_PRERELEASE": "allow" if freeze.prereleases else "",
    }
    if freeze.trusted_hosts:
        variables["UV_INSECURE_HOST"] = " ".join([*freeze.trusted_hosts, network.variables.get("UV_INSECURE_HOST", "")])
    if freeze.extra_indexes:
        network = network.with_index(" ".join(freeze.extra_indexes))
        variables["UV_DEFAULT_INDEX"] = freeze.index or ""
    elif freeze.index:
        # It alone supplies what it has. The machine's own indexes stay for what the kit needs and it lacks.
        network = network.with_index(freeze.index)
        variables["UV_INDEX_STRATEGY"] = "first-index"
    return network.with_variables({name: value.strip() for name, value in variables.items() if value})


def _origin(network: Network) -> str:
    """Two indexes may have different builds under one version."""
    names = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_FIND_LINKS", "UV_PRERELEASE")
    return digest(*(mask_urls(network.variables.get(name, "")) for name in names))


def _linked(freeze: Freeze, pins: Mapping[str, str], needs: Needs) -> list[Source]:
    """The files of the local --find-links folders that the lock may use, which a build cannot reach where they are."""
    wanted = tuple(f"{canonicalize_name(f'{name}-{version}')}-" for name, version in pins.items())
    files = [file for link in freeze.links if isinstance(link, Path) for file in sorted(link.iterdir())]
    used = [file for file in files if file.is_file() and canonicalize_name(file.name).startswith(wanted)]
    return [local_source(Local(path=file, extras=""), needs.directory) for file in used]


def _with_hashes(line: str, freeze: Freeze, listed: Sequence[Asked], added: Collection[str]) -> str:
    name = name_of(line) if by_version(line) or " @ " in line else None
    hashes = [value for each in listed if each.name == name and name not in added for value in freeze.hashes[each.text]]
    return " ".join([line, *(f"--hash={value}" for value in hashes)])
