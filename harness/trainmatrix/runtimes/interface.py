"""The interface that every runtime has, and what their workers and shells share."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from trainmatrix.base.errors import MachineryError
from trainmatrix.stacks.needs import Needs, Overrides, Progress
from trainmatrix_kit.wire.protocol import describe_exit

if TYPE_CHECKING:
    from trainmatrix.stacks.packages import Recipe
    from trainmatrix.stacks.targets import Target

WORKER_ARGUMENTS = ("-m", "trainmatrix_kit.worker")

# How long a worker gets to end its cells after its input closes, before it is killed.
GRACE_SECONDS = 1.5

_LONGEST_SECRET = 4096


@dataclass(frozen=True)
class Ending:
    """How a worker's process ended. As text, it completes the sentence "It ..."."""

    # Negative for a signal, and None if it only closed its output.
    code: int | None
    out_of_memory: bool = False

    def __str__(self) -> str:
        if self.code is None:
            return "closed its output"
        if self.out_of_memory:
            return "was killed for memory"
        # The worker's guard and a container's init process pass a signal on as 128 plus its number.
        return describe_exit(128 - self.code if 128 < self.code < 128 + signal.NSIG else self.code)


class WorkerProcess(Protocol):
    """A running `python -m trainmatrix_kit.worker`, whose working directory is its suite's folder."""

    def send(self, line: bytes) -> None:
        """Write to its standard input. Raises OSError if it has gone."""

    def lines(self) -> Iterator[bytes]:
        """Whole lines of its standard output, until it ends."""

    def log(self) -> str:
        """The end of its standard error."""

    def ending(self) -> Ending:
        """Ask only once `lines` has ended. Raises MachineryError if it is the engine that went away."""

    def stop(self) -> None:
        """End it and all that it started, within 3 seconds. May be called twice, and from any thread."""


class Store(Protocol):
    """An engine, as far as it keeps and builds images."""

    @property
    def command(self) -> Sequence[str]: ...

    @property
    def environ(self) -> Mapping[str, str]:
        """The variables for `command`."""

    @property
    def podman(self) -> bool: ...

    @property
    def context(self) -> str:
        """The name of Docker's own builder."""

    @property
    def limits(self) -> Sequence[str]:
        """Options of `build` without which no step would start."""

    def inspect(self, name: str) -> dict[str, Any] | None: ...


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What an environment was made from, as far as an export or a reproducer needs to know."""

    # None for a stack that was taken as it is.
    recipe: "Recipe | None" = None
    target: "Target | None" = None
    additions: Path | None = None
    # Inside an image of the user's.
    interpreter: str | None = None
    # An image that an engine keeps.
    store: Store | None = None
    image: str | None = None
    image_id: str = ""
    # What an image of our own making was built on.
    base_image: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)


class Environment(Protocol):
    """A suite's packages, ready to use."""

    @property
    def name(self) -> str: ...

    @property
    def image_digest(self) -> str | None: ...

    @property
    def built(self) -> bool:
        """False if it was there already."""

    @property
    def overrides(self) -> Overrides:
        """The same whether or not it was there already."""

    @property
    def origin(self) -> Origin: ...

    def worker(
        self, env: Mapping[str, str], gpus: Sequence[str], *, spans: bool = False
    ) -> AbstractContextManager[WorkerProcess]:
        """Start a worker that may use the GPUs with these UUIDs. It ends by itself if this process is killed.

        One for cells that span nodes gets this machine's network, its InfiniBand devices and the run's shared folder.
        """

    def shell(self, env: Mapping[str, str], gpus: Sequence[str]) -> int:
        """Run a shell on this process's standard streams, in the suite's folder, and return its exit code."""


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    def prepare(self, needs: Needs, progress: Progress) -> Environment:
        """Build what is missing. Raises BuildError for this suite, or MachineryError if nothing can go on.

        The BuildError is a NotForThisPlatformError if the suite cannot be installed on this platform at all.
        """

    def cancel(self) -> None:
        """Make a `prepare` in another thread give up at once."""

    def close(self) -> None: ...


def worker_variables(given: Mapping[str, str], *, kit: str, bin_folder: str, additions: str | None) -> dict[str, str]:
    """`given`, with the kit and the additions importable, and the environment's programs found first."""
    return {
        # Keeps __pycache__ out of suites, and out of an interpreter that is taken as it is.
        "PYTHONDONTWRITEBYTECODE": "1",
        **given,
        "PYTHONPATH": os.pathsep.join(filter(None, [kit, additions, given.get("PYTHONPATH")])),
        "PATH": os.pathsep.join(
            filter(None, [additions and f"{additions}/bin", bin_folder, given.get("PATH", os.defpath)])
        ),
    }


class Tail:
    """The last bytes of a stream, however long it is."""

    def __init__(self, limit: int = 32_768) -> None:
        self._limit = limit
        self._kept = b""
        self._lock = threading.Lock()

    def add(self, chunk: bytes) -> None:
        with self._lock:
            # The byte beyond the limit shows that the stream was cut.
            self._kept = (self._kept + chunk)[-self._limit - 1 :]

    def text(self) -> str:
        """A line that was cut is left out, because it may begin with the end of a secret, which no mask would match."""
        kept = self._kept
        if len(kept) > self._limit:
            _, _, whole_lines = kept.partition(b"\n")
            kept = whole_lines or kept[_LONGEST_SECRET:]
        return kept.decode(errors="replace")


def run_in_foreground(command: Sequence[str], variables: Mapping[str, str] | None, directory: Path | None) -> int:
    """Returns the command's exit code, as a shell would give it. Ctrl-C is left for the command to handle."""
    try:
        process = subprocess.Popen(command, env=variables, cwd=directory)
    except OSError as error:
        raise MachineryError(f"cannot start {command[0]}: {error.strerror}") from error
    while True:
        try:
            code = process.wait()
        except KeyboardInterrupt:
            continue
        return code if code >= 0 else 128 - code
