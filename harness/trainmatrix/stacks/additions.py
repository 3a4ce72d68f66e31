"""What the kit needs and a user's stack lacks. For an image or an interpreter, that goes into a folder beside it."""

import importlib.metadata
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from trainmatrix.base.errors import BuildError
from trainmatrix.base.files import digest
from trainmatrix.stacks.cache import building, cache_folder, using
from trainmatrix.stacks.exports import Export
from trainmatrix.stacks.images import LOCK
from trainmatrix.stacks.needs import Needs, Overrides, Progress
from trainmatrix.stacks.overrides import Asked, by_version, floats, last_of_each, line_of
from trainmatrix.stacks.packages import Packages, sources_of
from trainmatrix.stacks.pythons import Python
from trainmatrix.stacks.resolver import Resolver
from trainmatrix.stacks.targets import Target
from trainmatrix.stacks.tools import ToolFailedError

FOLDER = "additions"
_BESIDE = "Added beside"
# Any NumPy will do, since another would change the stack that is being tested.
KIT_NEEDS = {"pytest": "pytest>=8.1", "numpy": "numpy"}
PYTEST_FAMILY = ("pytest", "pluggy", "iniconfig")


@dataclass(frozen=True, kw_only=True)
class Additions:
    # None if the stack lacks nothing.
    folder: Path | None
    overrides: Overrides
    built: bool = False


def lacking(
    has: Mapping[str, str | None], own: Sequence[Asked], overrides: Sequence[Asked], needs: Needs
) -> tuple[list[str], list[Asked], list[str]]:
    """What a stack with these versions lacks of the kit's needs and of the suite's, and notes on what it keeps."""
    given = {each.name for each in overrides}
    kit = [line for name, line in KIT_NEEDS.items() if name not in given and not _meets(has, Requirement(line))]
    frameworks = {*map(canonicalize_name, needs.frameworks)}
    own = [each for each in own if each.name not in given]
    notes = [
        f"{needs.suite} asks for {each.text}, and runs on the stack's own {each.name} {has[each.name] or ''}".strip()
        + ". Give it with --with to replace that."
        for each in own
        if each.name in has and not ((wanted := by_version(line_of(each.package))) and _meets(has, wanted))
    ]
    return kit, [each for each in own if each.name not in has and each.name not in frameworks], notes


def _meets(has: Mapping[str, str | None], wanted: Requirement) -> bool:
    if (name := canonicalize_name(wanted.name)) not in has:
        return False
    try:
        return (version := has[name]) is None or wanted.specifier.contains(version, prereleases=True)
    except InvalidVersion:
        return True


def describe_additions(added: Mapping[str, str], has: Mapping[str, str | None]) -> str:
    return ", ".join(
        f"{name} {version}".strip() + (f" in place of {has[name] or 'its own'}" if name in has else "")
        for name, version in added.items()
    )


class Adder:
    """Makes the folders, each once. They are kept between runs."""

    def __init__(self, packages: Packages, prefer: Sequence[str], held: ExitStack, export: Export | None) -> None:
        self._packages, self._prefer, self._held, self._export = packages, prefer, held, export

    def beside(self, python: Python, target: Target, needs: Needs, progress: Progress) -> Additions:
        if self._export and (needs.overrides or needs.requirements or lacking(python.packages, [], [], needs)[0]):
            return _exported(self._export, python, target, needs)
        packages = self._packages
        overrides, account = last_of_each(packages.asked(needs.parsed_overrides(), needs, target, progress))
        own = packages.asked(needs.parsed_requirements(), needs, target, progress)
        kit, own, notes = lacking(python.packages, own, overrides, needs)
        account = replace(account, notes=(*account.notes, *notes))
        if not (lines := [*kit, *(line_of(each.package) for each in [*own, *overrides])]):
            return Additions(folder=None, overrides=account)
        named = {*(Requirement(line).name for line in kit), *(each.name for each in [*own, *overrides])}
        present = python.packages.keys() - named
        prefer = [pin for pin in self._prefer if Requirement(pin).name not in account.packages]
        try:
            with packages.resolver(sources_of([*own, *overrides]), packages.network, target) as resolver:
                floating = any(floats(each.wanted) for each in overrides)
                today = resolver.compile(lines, prefer, without=present) if floating else ""
                folder = cache_folder(FOLDER) / digest(python.identity, today, *lines, *prefer)
                self._held.enter_context(using(folder.name))
                with building(folder.name, progress, packages.tools.cancelled):
                    if built := not folder.exists():
                        progress(f"installing {', '.join(sorted(named))} into a folder beside {python.where}")
                        _install(resolver, folder, lines, prefer, present, python, target)
        except ToolFailedError as error:
            head = f"{python.where} needs {', '.join(sorted(named))}, which could not be put beside it:"
            raise BuildError("\n  ".join([head, *error.output[-25:]])) from error
        return Additions(folder=folder, overrides=_with_contents(account, folder, python), built=built)


def _exported(export: Export, python: Python, target: Target, needs: Needs) -> Additions:
    entry = export.entry(needs)
    if (entry.python, entry.machine) != (target.python, python.machine):
        raise BuildError(
            f"the export in {export.folder} is for Python {entry.python} on {entry.machine}, and {python.where} has "
            f"{target.python} on {python.machine}"
        )
    if not entry.additions:
        return Additions(folder=None, overrides=entry.overrides)
    folder, notes = export.folder / entry.additions, (note for note in entry.overrides.notes if _BESIDE not in note)
    return Additions(folder=folder, overrides=_with_contents(replace(entry.overrides, notes=(*notes,)), folder, python))


def _with_contents(account: Overrides, folder: Path, python: Python) -> Overrides:
    added = dict(sorted((str(canonicalize_name(each.name)), each.version) for each in _distributions(folder)))
    note = f"{_BESIDE} {python.where}: {describe_additions(added, python.packages)}."
    return replace(account, added=tuple(added), notes=(*account.notes, note))


def _distributions(folder: Path) -> Iterator[importlib.metadata.Distribution]:
    return map(importlib.metadata.Distribution.at, folder.glob("*.dist-info"))


def _install(
    resolver: Resolver,
    folder: Path,
    lines: Sequence[str],
    prefer: Sequence[str],
    present: set[str],
    python: Python,
    target: Target,
) -> None:
    """The stack's own packages stand, though no index may know them, unless an added one cannot work with them."""
    with tempfile.TemporaryDirectory(prefix=f"{folder.name}.", dir=folder.parent) as partial:
        filled = Path(partial, "packages")
        while True:
            (resolver.folder / LOCK).write_text(resolver.compile(lines, prefer, without=present))
            install = ["pip", "install", "--no-deps", "--no-sources", "--python", target.interpreter, *target.flags]
            install += ["--target", str(filled), "--requirement", LOCK]
            resolver.tools.uv("installing the packages", install, None, resolver.network, resolver.folder)
            # Old releases have requirements that only uv can still read.
            needed = [
                *filter(None, (by_version(line) for each in _distributions(filled) for line in each.requires or ()))
            ]
            unmet = [each for each in needed if target.meets(each.marker) and not _meets(python.packages, each)]
            if not (too_old := present.intersection(canonicalize_name(each.name) for each in unmet)):
                break
            present = present - too_old
            shutil.rmtree(filled)
        # uv has made its programs start this machine's Python.
        for program in filled.glob("bin/*"):
            first, newline, rest = program.read_bytes().partition(b"\n")
            if re.match(rb"#!.*python", first):
                mode = program.stat().st_mode
                program.unlink()
                program.write_bytes(b"#!" + os.fsencode(python.path) + newline + rest)
                program.chmod(mode)
        filled.chmod(0o755)
        filled.rename(folder)
