"""Passes values between a cell's processes through files, so that checks never rely on the collectives under test.

In a cell that spans nodes, each node has a folder of its own, and the workers copy what is published to the others.
"""

import math
import os
import pickle
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

#: Variables of a cell that spans nodes: the pipe into which a process writes the path of a file for the other nodes,
#: and the cell's folder on a file system that all nodes see, if there is one.
ANNOUNCEMENTS, SHARED_SCRATCH = "TRAINMATRIX_ANNOUNCEMENTS", "TRAINMATRIX_SHARED_SCRATCH"
NO_SHARED_FOLDER = "it needs a folder that all nodes see; give one with --shared"

#: The seconds that a rank which has raised waits for the others to do the same.
_PATIENCE = 10.0


class EveryRankError(Exception):
    """Every rank raised in the same call, so they can go on together. Its message is rank 0's error."""


@dataclass(frozen=True)
class _Raised:
    message: str


@dataclass
class _Counters:
    """Every rank counts its checks, and its folders within a check. That gives a folder one name on all ranks."""

    check: int = 0
    folder: int = 0


@dataclass(frozen=True, kw_only=True)
class FileExchange:
    """Every rank must call these methods in the same order."""

    rank: int
    #: The pytest processes of this cell: `devices` with `launch = "ranks"`, and 1 with `launch = "single"`.
    processes: int
    #: A folder of this node's.
    scratch: Path
    #: The machines that the ranks are spread over, and a folder that all of them see, if the run was given one.
    nodes: int = 1
    shared: Path | None = None
    _counters: _Counters = field(default_factory=_Counters, repr=False, compare=False)

    def begin_check(self) -> None:
        self._counters.check += 1
        self._counters.folder = 0

    @property
    def shares_files(self) -> bool:
        """Whether `directory` can give a folder."""
        return self.nodes == 1 or self.shared is not None

    def directory(self, name: str = "shared") -> Path:
        """A new folder, the same on every rank that calls this at the same point, removed with the cell.

        Where the ranks have no file system in common, it skips the check.
        """
        if not self.shares_files:
            import pytest

            pytest.skip(NO_SHARED_FOLDER)
        return self._folder(self.shared or self.scratch, name)

    def local_directory(self, name: str = "local") -> Path:
        """Like `directory`, but each node has its own, so it never skips."""
        return self._folder(self.scratch, name)

    def _folder(self, root: Path, name: str) -> Path:
        self._counters.folder += 1
        label = re.sub(r"\W+", "-", name)
        path = root / f"{self._counters.check}.{self._counters.folder}-{label}"
        path.mkdir(parents=True, exist_ok=True)
        return path

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank. It goes through files, never through the collectives under test."""
        if self.processes == 1:
            return [value]
        folder = self.local_directory("gather")
        publish(folder / str(self.rank), value)
        return [_wait_and_read(folder / str(rank)) for rank in range(self.processes)]

    def gather_call(self, function: Callable[[], T]) -> list[T]:
        """Every rank's result of `function`. If it raises on all of them, all raise the same `EveryRankError`.

        An error on only some ranks is raised as it is, because the ranks' collectives may then be out of step.
        """
        folder = self.local_directory("gather")
        files = [folder / str(rank) for rank in range(self.processes)]
        try:
            result = function()
        except BaseException as error:
            # torch's CheckpointException is no Exception. Nor are pytest's outcomes, which must end the check.
            if isinstance(error, KeyboardInterrupt | SystemExit) or hasattr(error, "pytrace"):
                raise
            publish(files[self.rank], _Raised(f"{type(error).__name__}: {error}"))
            if not _appear(files, _PATIENCE) or not all(isinstance(_wait_and_read(file), _Raised) for file in files):
                raise
            raise EveryRankError(_wait_and_read(files[0]).message) from error
        if self.processes == 1:
            return [result]
        publish(files[self.rank], result)
        results = [_wait_and_read(file) for file in files]
        if raised := [(rank, one) for rank, one in enumerate(results) if isinstance(one, _Raised)]:
            raise RuntimeError(f"rank {raised[0][0]} raised {raised[0][1].message}")
        return results

    def barrier(self) -> None:
        self.gather(None)

    def once(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone, and return its result on every rank. If it raises, every rank does."""
        try:
            result = function() if self.rank == 0 else None
        except BaseException as error:
            # The error is sent as a name and a message, because pytest's outcomes and some others cannot be pickled.
            self.gather((None, (type(error).__name__, str(error))))
            raise
        result, failure = self.gather((result, None))[0]
        if failure:
            _raise_again(*failure)
        return result  # type: ignore[return-value]


def _raise_again(kind: str, message: str) -> NoReturn:
    """Raise rank 0's error with the same message, because a known issue must match the message of every rank."""
    import pytest

    if kind == "Skipped":
        pytest.skip(message)
    pytest.fail(message if kind == "Failed" else f"{kind}: {message}", pytrace=False)


def write_atomically(path: Path, value: object) -> None:
    """Pickle `value` so that a reader sees all of the file or none."""
    write_whole(path, pickle.dumps(value))


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def publish(path: Path, value: object) -> None:
    """Pickle `value` into the cell's scratch folder, on every node."""
    write_atomically(path, value)
    if announcements := os.environ.get(ANNOUNCEMENTS):
        with open(announcements, "wb", buffering=0) as pipe:
            pipe.write(os.fsencode(path) + b"\n")


def _appear(paths: list[Path], seconds: float) -> bool:
    pause, end = 0.0005, time.monotonic() + seconds
    while not all(path.exists() for path in paths):
        if time.monotonic() > end:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return True


def _wait_and_read(path: Path) -> Any:
    _appear([path], math.inf)
    return pickle.loads(path.read_bytes())
