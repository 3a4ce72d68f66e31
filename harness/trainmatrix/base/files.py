"""Reading, writing and hashing files."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from trainmatrix.base.errors import MachineryError, UsageError

_GENERATED = ("__pycache__", "build", "node_modules")
_END = 8 * 2**20


def write_atomically(path: Path, data: bytes | Iterable[bytes]) -> None:
    """Writes the file so that a reader sees all of it or none of it."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
        partial.replace(path)
    except OSError as error:
        raise MachineryError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink(missing_ok=True)


def require_empty(flag: str, folder: Path) -> None:
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{flag} {folder} exists and is no empty folder. Nothing is overwritten; name another.")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill. Its files appear in `path`, which is absent or empty, only if the block ends without error."""
    made = not path.exists()
    (partial := path.absolute() / f".{uuid.uuid4().hex}.partial").mkdir(parents=True)
    try:
        yield partial
        for child in [*partial.iterdir()]:
            child.rename(path / child.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        if made and not any(path.iterdir()):
            path.rmdir()


def read_file(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded too.
            data = b"" if (size := os.fstat(file.fileno()).st_size) > limit else file.read(size or limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    if max(size, len(data)) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return data


def inside(folder: Path, relative: str) -> Path | None:
    """The regular file that a record names, unless it is absent or leads out of the run's folder."""
    try:
        path = (folder / relative).resolve()
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def digest(*parts: str | bytes) -> str:
    """A short name for these inputs."""
    whole = hashlib.sha256()
    for part in parts:
        whole.update(hashlib.sha256(os.fsencode(part)).digest())
    return whole.hexdigest()[:16]


def is_generated(folder: Path) -> bool:
    """Whether the folder is an environment, a cache or a run's results, and so no part of a package or suite."""
    return any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "CACHEDIR.TAG", "journal.jsonl"))


def walk_sources(root: Path, leave_out: Callable[[Path], object]) -> Iterator[Path]:
    """Each folder and then its files, in the order of their names. Links are followed, except in a circle.

    It passes over generated folders, and over the folders that `leave_out` picks.
    """
    for parent, folders, files in os.walk(root, followlinks=True):
        here = Path(parent)
        inner = (here / name for name in sorted(folders) if not here.resolve().is_relative_to((here / name).resolve()))
        folders[:] = [folder.name for folder in inner if not is_generated(folder) and not leave_out(folder)]
        yield from (here, *(here / name for name in sorted(files) if os.path.isfile(here / name)))


def folder_digest(folder: Path, results: Path, salt: str = "") -> str:
    """A hash of a folder's files. Hidden files, generated files and stored runs do not count."""
    digest, results = hashlib.sha256(salt.encode()), results.resolve()
    for path in walk_sources(folder, lambda inner: inner == results or inner.is_symlink() or _is_ignored(inner)):
        with contextlib.suppress(OSError):
            if path.is_file() and not path.name.startswith("."):
                digest.update(os.fsencode(f"{path.relative_to(folder)}\0{path.stat().st_size}\0"))
                digest.update(_ends(path))
    return digest.hexdigest()[:16]


def files_digest(paths: Iterable[Path], salt: str) -> str:
    """A hash of those of the paths that are files."""
    digest = hashlib.sha256(salt.encode())
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            digest.update(_ends(path) if path.is_file() else b"")
    return digest.hexdigest()[:16]


def _ends(path: Path) -> bytes:
    """The whole of a source file, and enough of a dataset that may have gigabytes."""
    with path.open("rb") as file:
        head = file.read(_END)
        file.seek(max(len(head), path.stat().st_size - _END))
        return head + file.read(_END)


def _is_ignored(folder: Path) -> bool:
    return folder.name.startswith(".") or folder.name in _GENERATED or folder.suffix == ".egg-info"
