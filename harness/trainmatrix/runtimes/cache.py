"""The folder in which this tool keeps environments and locks between runs."""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from trainmatrix.errors import BuildError, MachineryError
from trainmatrix.runtimes.base import Progress


def cache_root() -> Path:
    return Path(os.environ.get("TRAINMATRIX_CACHE") or user_cache_path("trainmatrix")).absolute()


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MachineryError(f"cannot create {folder}: {error.strerror}; set TRAINMATRIX_CACHE to move it") from error
    return folder


def digest(*parts: str | bytes) -> str:
    """A short name for these inputs."""
    whole = hashlib.sha256()
    for part in parts:
        whole.update(hashlib.sha256(os.fsencode(part)).digest())
    return whole.hexdigest()[:16]


def build_lock(name: str) -> FileLock:
    return FileLock(cache_folder("locks") / f"{digest(name)}.lock")


@contextmanager
def building(name: str, progress: Progress, cancelled: threading.Event) -> Iterator[None]:
    """Be the only builder of `name` among this user's runs."""
    lock = build_lock(name)
    announced = False
    while not lock.is_locked:
        if cancelled.is_set():
            raise BuildError("the build was interrupted")
        try:
            lock.acquire(timeout=0.2)
        except Timeout:
            if not announced:
                progress(f"waiting for another build of {name}")
            announced = True
    try:
        yield
    finally:
        lock.release()
