"""Reading a requirements file, as `pip freeze`, `pip-compile` and `uv export` write it and as people edit it."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainmatrix.base.errors import BuildError, UsageError
from trainmatrix.base.files import read_file
from trainmatrix.base.secrets import mask_urls
from trainmatrix.stacks.requirements import Wanted, parse_requirement

_LARGEST = 16 * 2**20
_SHORT = {
    "r": "--requirement",
    "c": "--constraint",
    "e": "--editable",
    "i": "--index-url",
    "f": "--find-links",
}
_OPTION = re.compile(r"-(?P<short>[rceif])\s*(?P<rest>.+)|(?P<long>--[a-z-]+)(?:[=\s]\s*(?P<value>.+))?")
_HASH = re.compile(r"\s+--hash[=\s]\s*(\S+)")
# uv reads these in a lock as pip does.
_PASSED_ON = ("--no-index", "--no-binary", "--only-binary")
# These choose nothing that pins leave open, or say what is done anyway.
_WITHOUT_EFFECT = ("--prefer-binary", "--require-hashes", "--use-feature")


@dataclass(kw_only=True)
class Freeze:
    path: Path
    # Each requirement as it was written, and as it was understood.
    entries: list[tuple[str, Wanted]] = field(default_factory=list)
    hashes: dict[str, list[str]] = field(default_factory=dict)
    constraints: list[str] = field(default_factory=list)
    index: str | None = None
    extra_indexes: list[str] = field(default_factory=list)
    # Pages, and folders of this machine, that hold packages.
    links: list[str | Path] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    prereleases: bool = False
    options: list[str] = field(default_factory=list)

    def option_lines(self) -> list[str]:
        given: dict[str, Sequence[object]] = {
            "--index-url": [self.index] if self.index else [],
            "--extra-index-url": self.extra_indexes,
            "--find-links": self.links,
            "--trusted-host": self.trusted_hosts,
        }
        lines = [f"{option} {shlex.quote(str(value))}" for option, values in given.items() for value in values]
        return [*lines, *self.options, *(["--pre"] if self.prereleases else [])]


def read_freeze(path: Path) -> Freeze:
    """Paths start at their file's folder, and a package's first here, as for pip. Any fault is a BuildError."""
    freeze = Freeze(path=path)
    try:
        _read(freeze, path, (), constrains=False)
    except UsageError as error:
        raise BuildError(mask_urls(str(error))) from error
    if not freeze.entries:
        raise BuildError(f"{path} names no package")
    return freeze


def _read(freeze: Freeze, path: Path, within: Sequence[Path], *, constrains: bool) -> None:
    if path.resolve() in within:
        raise UsageError(f"{path} includes itself")
    for number, line in _lines(path):
        try:
            found = _OPTION.fullmatch(line)
            option = found and (found["long"] or _SHORT[found["short"]])
            value = (found["rest"] or found["value"] or "") if found else line
            if option in ("--requirement", "--constraint"):
                if "://" in value:
                    raise UsageError(f"{value} is not fetched; save it beside this file")
                other = path.parent / _word(value)
                _read(freeze, other, (*within, path.resolve()), constrains=constrains or option == "--constraint")
            elif option and option != "--editable":
                _take_option(freeze, option, _word(value), path.parent)
            elif constrains:
                freeze.constraints.append(_HASH.sub("", value))
            else:
                _take_requirement(freeze, value, path.parent)
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from error


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Without comments, with continued lines joined, and with each ${VARIABLE} filled in."""
    data = read_file(path, _LARGEST)
    text, pending, first = data.decode(json.detect_encoding(data), "replace"), "", 0
    for number, line in enumerate([*text.splitlines(), ""], 1):
        first, line = first if pending else number, re.sub(r"(^|\s)#.*", "", line).rstrip()
        pending += line.removesuffix("\\")
        if pending.strip() and not line.endswith("\\"):
            yield (
                first,
                re.sub(r"\$\{([A-Z0-9_]+)\}", lambda found: os.environ.get(found[1], found[0]), pending.strip()),
            )
            pending = ""


def _word(value: str) -> str:
    try:
        return " ".join(shlex.split(value))
    except ValueError as error:
        raise UsageError(f"{value} has a quote that is not closed") from error


def _take_option(freeze: Freeze, option: str, value: str, folder: Path) -> None:
    if option == "--pre":
        freeze.prereleases = True
    elif option in _PASSED_ON:
        freeze.options.append(f"{option} {value}".strip())
    elif option == "--index-url" and value:
        freeze.index = value
    elif option == "--extra-index-url" and value:
        freeze.extra_indexes.append(value)
    elif option == "--trusted-host" and value:
        freeze.trusted_hosts.append(value)
    elif option == "--find-links" and value.startswith(("http://", "https://")):
        freeze.links.append(value)
    elif option == "--find-links" and value:
        if not (local := folder / os.path.expanduser(value.removeprefix("file://"))).is_dir():
            raise UsageError(f"--find-links names {local}, which is no folder")
        freeze.links.append(local.resolve())
    elif option not in _WITHOUT_EFFECT:
        raise UsageError(f"{option} lacks its value, or is no option of a requirements file")


def _take_requirement(freeze: Freeze, line: str, folder: Path) -> None:
    text = _HASH.sub("", line).strip()
    with suppress(UsageError):
        parse_requirement(text, Path.cwd())
        folder = Path.cwd()
    try:
        freeze.entries.append((text, parse_requirement(text, folder)))
    except UsageError as error:
        if "@ file://" not in text:
            raise
        advice = "conda's packages are frozen so; `pip list --format=freeze` writes their versions instead"
        raise UsageError(f"{error}. {advice}") from error
    freeze.hashes[text] = _HASH.findall(line)
