"""Which file holds a folder's pytest settings. pytest itself reads it; the host only needs to know where it is."""

import configparser
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path

_DEDICATED = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")
_SHARED = ("pyproject.toml", "tox.ini", "setup.cfg")
_PROJECT = ("pyproject.toml", "setup.py")


def settings_file(folder: Path) -> Path | None:
    files = [path for name in (*_DEDICATED, *_SHARED) if os.path.isfile(path := folder / name)]
    return next((path for path in files if path.name in _DEDICATED or _has_section(path)), None)


def project_of(tests: Sequence[Path]) -> Path:
    """The nearest folder around these tests that has pytest's settings, is a package or is a git checkout."""
    shared = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in tests]))
    for folder in (shared, *shared.parents[:-1]):
        if settings_file(folder) or any(os.path.exists(folder / name) for name in (*_PROJECT, ".git")):
            return folder
    return shared


def unused_above(folder: Path) -> list[Path]:
    """The settings and conftest files that a plain pytest in this folder would take from the folders above it."""
    if settings_file(folder):
        return []
    conftests = []
    for parent in folder.parents:
        conftests += [parent / "conftest.py"] if os.path.isfile(parent / "conftest.py") else []
        if found := settings_file(parent):
            return [found, *conftests]
    # With no settings anywhere, pytest still looks for conftest files up to the project's root.
    roots = [parent for parent in folder.parents if any(os.path.isfile(parent / name) for name in _PROJECT)]
    return [path for path in conftests if roots and path.is_relative_to(roots[0])]


def _has_section(path: Path) -> bool:
    """A file that cannot be read counts as having one, so that pytest gets to say what is wrong with it."""
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix == ".toml":
            return "pytest" in tomllib.loads(text).get("tool", {})
        parser = configparser.RawConfigParser(strict=False)
        parser.read_string(text)
    except (OSError, ValueError, TypeError, configparser.Error):
        return True
    return parser.has_section("pytest") or parser.has_section("tool:pytest")
