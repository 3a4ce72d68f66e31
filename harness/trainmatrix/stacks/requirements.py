"""A requirement as people write it: a name with versions, a wheel, a folder or a git URL."""

import os
import re
import tarfile
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from trainmatrix.base.errors import UsageError
from trainmatrix.base.secrets import mask_urls
from trainmatrix.base.text import first_line

_NAMED = re.compile(r"[A-Za-z0-9][\w.-]*\s*(?P<extras>\[[\w\s,.-]*\])?\s*@\s*(?P<location>(?:[a-z+]+://|[./~]).*)")
_EXTRAS = re.compile(r"(?P<location>.+?)(?P<extras>\[[\w\s,.-]*\])")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
# After a path or a URL, which may hold a semicolon of their own, a marker is set off by a space.
_MARKED = re.compile(r"(?P<rest>.+?)(?:\s+;\s*|;\s+)(?P<marker>.+)")
_IN_A_WHEEL = re.compile(r"[^/]+\.dist-info/METADATA")
_IN_A_SOURCE_ARCHIVE = re.compile(r"(\./)?([^/]+/)?(pyproject\.toml|setup\.py)")


@dataclass(frozen=True, kw_only=True)
class Published:
    """On an index, or at an http URL: uv fetches it."""

    text: str
    marker: Marker | None = None


@dataclass(frozen=True, kw_only=True)
class Local:
    path: Path
    extras: str
    marker: Marker | None = None


@dataclass(frozen=True, kw_only=True)
class Git:
    url: str
    revision: str | None
    subdirectory: str
    extras: str
    marker: Marker | None = None


Wanted = Published | Local | Git


def parse_requirement(text: str, start: Path) -> Wanted:
    """A relative path begins at `start`."""
    shown = mask_urls(text)
    text = re.sub(r"^(-e|--editable)\s+", "", text.strip())
    if not text or text.startswith("-") or not text.isprintable():
        raise UsageError(f"{shown!r} is not a requirement; give a version, a wheel, a folder or a git URL")
    marked = None if os.path.exists(start / text) else _MARKED.fullmatch(text)
    if not marked:
        return _unmarked(shown, text, start)
    try:
        marker = Marker(marked["marker"])
    except InvalidMarker as error:
        raise UsageError(f"{shown!r} has no valid marker after its semicolon ({first_line(str(error))})") from error
    return replace(_unmarked(shown, marked["rest"], start), marker=marker)


def _unmarked(shown: str, text: str, start: Path) -> Wanted:
    match = _NAMED.fullmatch(text) or (None if os.path.exists(start / text) else _EXTRAS.fullmatch(text))
    location, extras = (match["location"], match["extras"] or "") if match else (text, "")
    if location.startswith("git+"):
        return _git(location.removeprefix("git+"), extras)
    if location.startswith(("http://", "https://")):
        if urlsplit(location).path.endswith(".git"):
            raise UsageError(f"{shown!r}: a git URL begins with git+, as in git+{mask_urls(location)}")
        return Published(text=text)
    if location.startswith("file://"):
        return _local(shown, Path(unquote(urlsplit(location).path)), extras)
    if "/" in location or location.startswith((".", "~")) or location.endswith(_ARCHIVES):
        return _local(shown, start / os.path.expanduser(location), extras)
    if os.path.isfile(start / location) or location.endswith(".txt"):
        return _local(shown, start / location, extras)
    try:
        marker = Requirement(text).marker
    except InvalidRequirement as error:
        problem = first_line(str(error))
        raise UsageError(f"{shown!r} is not a requirement ({problem}); write it as name==1.2.3 or ./folder") from error
    return Published(text=text.partition(";")[0], marker=marker)


def is_project(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("pyproject.toml", "setup.py"))


def _local(shown: str, path: Path, extras: str) -> Local:
    path = Path(os.path.abspath(path))
    if not os.path.exists(path):
        raise UsageError(f"the requirement {shown!r} names {path}, which does not exist")
    if path.is_dir() and not is_project(path):
        raise UsageError(f"the requirement {shown!r} names {path}, which has no pyproject.toml or setup.py")
    if not path.is_dir() and not (path.is_file() and path.name.endswith(_ARCHIVES)):
        raise UsageError(
            f"the requirement {shown!r} names the file {path}, which is neither a wheel nor a source archive; "
            "a list of requirements is not read, so give each of its packages by itself, or the whole as --requirements"
        )
    if not path.is_dir() and (why := _why_no_package(path)):
        raise UsageError(f"the requirement {shown!r} names the file {path}, which is no package: {why}")
    return Local(path=path, extras=extras)


def _why_no_package(archive: Path) -> str | None:
    try:
        if archive.name.endswith(".tar.gz"):
            with tarfile.open(archive) as tar:
                found = any(_IN_A_SOURCE_ARCHIVE.fullmatch(member.name) for member in tar)
        else:
            with zipfile.ZipFile(archive) as zipped:
                names = zipped.namelist()
            if archive.suffix == ".whl":
                parse_wheel_filename(archive.name)
                return None if any(map(_IN_A_WHEEL.fullmatch, names)) else "it has no METADATA"
            found = any(map(_IN_A_SOURCE_ARCHIVE.fullmatch, names))
    except (OSError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile, InvalidWheelFilename) as error:
        return first_line(str(error)).rstrip(":")
    return None if found else "it has no pyproject.toml or setup.py"


def _git(location: str, extras: str) -> Git:
    parts = urlsplit(location)
    if not parts.scheme:
        raise UsageError(f"git+{mask_urls(location)} has no scheme, such as git+https:// or git+file://")
    path, at, revision = parts.path.rpartition("@")
    if not at:
        path = parts.path
    return Git(
        url=f"{parts.scheme}://{parts.netloc}{path}",
        revision=unquote(revision) if at else None,
        subdirectory=parse_qs(parts.fragment).get("subdirectory", [""])[0],
        extras=extras,
    )
