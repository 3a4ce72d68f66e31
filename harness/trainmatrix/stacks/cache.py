"""The folder in which this tool keeps environments and locks between runs."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from trainmatrix.base.errors import BuildError, MachineryError
from trainmatrix.base.files import digest
from trainmatrix.stacks.needs import Progress


def cache_root() -> Path:
    return Path(os.environ.get("TRAINMATRIX_CACHE") or user_cache_path("trainmatrix")).absolute()


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MachineryError(f"cannot create {folder}: {error.strerror}; set TRAINMATRIX_CACHE to move it") from error
    return folder


@contextmanager
def using(name: str) -> Iterator[None]:
    """Stop `clean` from removing an image or environment during the block, and record the time of this use."""
    with (cache_folder("used") / digest(name)).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        os.utime(file.name)
        yield


def last_use(name: str) -> float:
    path = cache_root() / "used" / digest(name)
    return path.stat().st_mtime if path.exists() else 0.0


@contextmanager
def unused(name: str) -> Iterator[bool]:
    """Whether no run uses this image or environment. If so, none can start to use it before the block ends."""
    path = cache_folder("used") / digest(name)
    if not path.exists():
        path.touch()
        os.utime(path, (0, 0))
    # NFS grants an exclusive lock only on a file that is open for writing.
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            free = True
        except BlockingIOError:
            free = False
        yield free


@contextmanager
def claimed(name: str) -> Iterator[bool]:
    """Whether no one else uses this. If so, the block has it alone, and the time of this use is recorded."""
    with unused(name) as free:
        if free:
            os.utime(cache_root() / "used" / digest(name))
        yield free


@contextmanager
def building(name: str, progress: Progress, cancelled: threading.Event) -> Iterator[None]:
    """Hold the lock that lets only one of this user's runs build `name` at a time."""
    lock = FileLock(cache_folder("locks") / f"{digest(name)}.lock")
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
