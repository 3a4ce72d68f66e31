"""A worker's temporary folder, which holds its cells' scratch folders."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

# This file stays locked for as long as any process of the worker lives.
_MARKER = ".trainmatrix-worker"


@contextlib.contextmanager
def open_home() -> Iterator[Path]:
    """A killed worker cannot remove its folder, so each new worker removes those of dead ones, as a node does."""
    # The name is short, because the path of a Unix socket under it is limited to about a hundred bytes.
    home = Path(tempfile.mkdtemp(prefix="tm"))
    try:
        with open(home / "unlocked", "w") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX)
            os.rename(marker.name, home / _MARKER)
            remove_abandoned(home.parent)
            yield home
    finally:
        _remove(home)


def _remove(home: Path) -> None:
    """The marker goes last, so that what is left is still known for a worker's if this process is killed meanwhile."""
    for folder in home.glob("*/"):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(home, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    for folder in parent.glob("tm????????"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with open(folder / _MARKER) as marker:
                    fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(folder)
