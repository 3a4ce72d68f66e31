"""results/<run>, and results/latest."""

import contextlib
import errno
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from trainmatrix.errors import MachineryError

LATEST = "latest"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space; --resume finishes a run that had begun." if full else "Choose another --results."
        raise MachineryError(f"Cannot write {path}: {error.strerror}. {remedy}") from error


def new_run_name() -> str:
    """Sorts by time, and differs between runs that start in the same second."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"


def is_run_name(name: str) -> bool:
    return re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]{6}", name) is not None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def create(self) -> None:
        with writing(self.path.parent):
            self.path.mkdir(parents=True)

    def make_latest(self) -> None:
        """A relative link, which survives a move of the results folder, and is replaced in one step."""
        latest, staged = self.path.with_name(LATEST), self.path / f".{LATEST}"
        if latest.is_dir() and not latest.is_symlink():
            # What a download of CI artifacts leaves in place of the link.
            raise MachineryError(f"{latest} is a folder, where a link to the latest run belongs. Rename it.")
        with writing(latest):
            staged.unlink(missing_ok=True)
            os.symlink(self.path.name, staged)
            os.replace(staged, latest)

    def write_cell_file(self, cell: str, attempt: int, name: str, content: bytes) -> str:
        """Returns the file's path within the run's folder."""
        relative = Path("cells", cell, f"attempt-{attempt}" if attempt > 1 else "", name)
        with writing(self.path / relative):
            (self.path / relative).parent.mkdir(parents=True, exist_ok=True)
            (self.path / relative).write_bytes(content)
        return relative.as_posix()
