"""A requirement as people write it: a name with versions, a wheel, a folder or a git URL."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement

from trainmatrix.errors import UsageError
from trainmatrix.runtimes.tools import without_credentials

_NAMED = re.compile(r"[A-Za-z0-9][\w.-]*\s*(?P<extras>\[[\w\s,.-]*\])?\s*@\s*(?P<location>(?:[a-z+]+://|[./~]).*)")
_EXTRAS = re.compile(r"(?P<location>.+?)(?P<extras>\[[\w\s,.-]*\])")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


@dataclass(frozen=True, kw_only=True)
class Published:
    """On an index, or at an http URL: uv fetches it."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Local:
    path: Path
    extras: str


@dataclass(frozen=True, kw_only=True)
class Git:
    url: str
    revision: str | None
    subdirectory: str
    extras: str


Wanted = Published | Local | Git


def parse_requirement(text: str, start: Path) -> Wanted:
    """A relative path begins at `start`."""
    shown = without_credentials(text)
    text = re.sub(r"^(-e|--editable)\s+", "", text.strip())
    if not text or text.startswith("-") or not text.isprintable():
        raise UsageError(f"{shown!r} is not a requirement; give a version, a wheel, a folder or a git URL")
    match = _NAMED.fullmatch(text) or (None if os.path.exists(start / text) else _EXTRAS.fullmatch(text))
    location, extras = (match["location"], match["extras"] or "") if match else (text, "")
    if location.startswith("git+"):
        return _git(location.removeprefix("git+"), extras)
    if location.startswith(("http://", "https://")):
        if urlsplit(location).path.endswith(".git"):
            raise UsageError(f"{shown!r}: a git URL begins with git+, as in git+{without_credentials(location)}")
        return Published(text=text)
    if location.startswith("file://"):
        return _local(shown, Path(unquote(urlsplit(location).path)), extras)
    if "/" in location or location.startswith((".", "~")) or location.endswith(_ARCHIVES):
        return _local(shown, start / os.path.expanduser(location), extras)
    try:
        Requirement(text)
    except InvalidRequirement as error:
        problem = str(error).splitlines()[0]
        raise UsageError(f"{shown!r} is not a requirement ({problem}); write it as name==1.2.3 or ./folder") from error
    return Published(text=text)


def _local(shown: str, path: Path, extras: str) -> Local:
    path = Path(os.path.abspath(path))
    if not os.path.exists(path):
        raise UsageError(f"the requirement {shown!r} names {path}, which does not exist")
    if path.is_dir() and not any(os.path.isfile(path / name) for name in ("pyproject.toml", "setup.py")):
        raise UsageError(f"the requirement {shown!r} names {path}, which has no pyproject.toml or setup.py")
    if not path.is_dir() and not path.name.endswith(_ARCHIVES):
        raise UsageError(f"the requirement {shown!r} is neither a wheel nor a source archive")
    return Local(path=path, extras=extras)


def _git(location: str, extras: str) -> Git:
    parts = urlsplit(location)
    if not parts.scheme:
        raise UsageError(f"git+{without_credentials(location)} has no scheme, such as git+https:// or git+file://")
    path, at, revision = parts.path.rpartition("@")
    if not at:
        path = parts.path
    return Git(
        url=f"{parts.scheme}://{parts.netloc}{path}",
        revision=unquote(revision) if at else None,
        subdirectory=parse_qs(parts.fragment).get("subdirectory", [""])[0],
        extras=extras,
    )
