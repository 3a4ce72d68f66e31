"""Workers and shells in an interpreter on this machine, and the runtime that takes trainmatrix's own."""

import os
import subprocess
import sys
import sysconfig
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainmatrix.base.errors import MachineryError
from trainmatrix.base.files import digest
from trainmatrix.base.processes import kill_marked
from trainmatrix.base.resources import KIT
from trainmatrix.runtimes import operators
from trainmatrix.runtimes.interface import (
    GRACE_SECONDS,
    WORKER_ARGUMENTS,
    Ending,
    Origin,
    Tail,
    WorkerProcess,
    run_in_foreground,
    worker_variables,
)
from trainmatrix.stacks.cache import cache_folder
from trainmatrix.stacks.needs import Needs, Overrides, Progress, RuntimeOptions

# Inherited by all that a worker starts, so that a daemon can still be found when the worker itself was killed.
MARK = "TRAINMATRIX_WORKER"

# Each changes which checks run or what makes them fail, and the record would not show it. --env can still give them.
_CHANGES_VERDICTS = (
    "PYTEST_ADDOPTS",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD",
    "PYTEST_PLUGINS",
    "PYTHONBREAKPOINT",
    "PYTHONINSPECT",
    "PYTHONOPTIMIZE",
    "PYTHONWARNINGS",
    "PY_IGNORE_IMPORTMISMATCH",
)


def inheritable(environ: Mapping[str, str], whose: str = "The host's") -> tuple[dict[str, str], tuple[str, ...]]:
    """The host's variables that workers get, and a note for each that is set and could change a verdict."""
    inherited, notes = dict(environ), []
    for name in filter(environ.get, _CHANGES_VERDICTS):
        # Without these filters, a check would pass here that fails under plain pytest in the same shell.
        if name == "PYTHONWARNINGS" and _makes_errors(environ[name]):
            notes.append(f"{whose} {name}={environ[name]} reaches the cells, and turns warnings into errors.")
        else:
            del inherited[name]
            notes.append(f"{whose} {name} does not reach the cells.")
    return inherited, tuple(notes)


def _makes_errors(filters: str) -> bool:
    """Python takes any beginning of an action's name for that action."""
    actions = [each.partition(":")[0].strip() for each in filters.split(",")]
    return any(action and "error".startswith(action) for action in actions)


@dataclass(frozen=True, kw_only=True)
class LocalEnvironment:
    name: str
    built: bool
    python: Path
    bin_folder: Path
    directory: Path
    inherited: Mapping[str, str]
    # What its compiled operators depend on, from `operators.identity`.
    identity: str
    image_digest: str | None = None
    overrides: Overrides = field(default_factory=Overrides)
    origin: Origin = field(default_factory=Origin)

    @contextmanager
    def worker(self, env: Mapping[str, str], gpus: Sequence[str], *, spans: bool = False) -> Iterator[WorkerProcess]:
        variables = self._variables(env, gpus)
        with operators.claim_store(digest(self.identity, operators.compilers(variables)), variables) as store:
            if store:
                variables |= operators.store_variables(str(operators.store_folder(store)), variables)
            with closing(LocalWorker([str(self.python), *WORKER_ARGUMENTS], self.directory, variables)) as process:
                yield process

    def shell(self, env: Mapping[str, str], gpus: Sequence[str]) -> int:
        return run_in_foreground([os.environ.get("SHELL") or "sh"], self._variables(env, gpus), self.directory)

    def _variables(self, env: Mapping[str, str], gpus: Sequence[str]) -> dict[str, str]:
        given = {**self.inherited, "CUDA_VISIBLE_DEVICES": ",".join(gpus), **env}
        additions = str(self.origin.additions) if self.origin.additions else None
        return worker_variables(given, kit=str(_kit_folder()), bin_folder=str(self.bin_folder), additions=additions)


def _kit_folder() -> Path:
    """A folder that holds the kit alone. Its real parent may be this interpreter's whole site-packages."""
    folder = cache_folder(f"kits/{digest(str(KIT))}")
    with suppress(FileExistsError):
        (folder / KIT.name).symlink_to(KIT)
    return folder


class LocalWorker:
    def __init__(self, command: Sequence[str], directory: Path, variables: Mapping[str, str]) -> None:
        self._mark = uuid.uuid4().hex
        try:
            self._process = subprocess.Popen(
                command,
                cwd=directory,
                env={**variables, MARK: self._mark},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise MachineryError(f"cannot start a worker in {directory}: {error}") from error
        self._log = Tail()
        self._sending = threading.Lock()
        self._drainer = threading.Thread(target=self._drain, daemon=True)
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._drainer.start()
        self._reaper.start()

    def send(self, line: bytes) -> None:
        assert self._process.stdin
        with self._sending:
            if self._process.stdin.closed:
                raise BrokenPipeError("the worker was stopped")
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def lines(self) -> Iterator[bytes]:
        assert self._process.stdout
        with suppress(ValueError):  # closed under a reader that outlived the worker
            yield from (line for line in self._process.stdout if line.endswith(b"\n"))

    def log(self) -> str:
        if self._process.returncode is not None:
            self._drainer.join(1)
        return self._log.text()

    def ending(self) -> Ending:
        self._reaper.join(GRACE_SECONDS)
        return Ending(self._process.returncode)

    def stop(self) -> None:
        assert self._process.stdin
        # A sender that is stuck on a full pipe holds the lock; the kill below frees it.
        if self._sending.acquire(timeout=0.2):
            with suppress(OSError):
                self._process.stdin.close()
            self._sending.release()
        self._reaper.join(GRACE_SECONDS)
        if self._reaper.is_alive():
            self._kill_all()
            self._reaper.join(1)

    def close(self) -> None:
        self.stop()
        assert self._process.stdout
        if not self._reaper.is_alive():
            self._process.stdout.close()

    def _drain(self) -> None:
        assert self._process.stderr
        with self._process.stderr as stream:
            while chunk := os.read(stream.fileno(), 65_536):
                self._log.add(chunk)

    def _reap(self) -> None:
        self._process.wait()
        # Leftover processes would hold their GPUs, and keep open the pipe whose closing shows that the worker ended.
        self._kill_all()

    def _kill_all(self) -> None:
        kill_marked(MARK, self._mark, self._process.pid)


def _installed() -> list[str]:
    """The folders of this interpreter's distributions, whose names have their versions."""
    return sorted(found.name for folder in filter(None, sys.path) for found in Path(folder).glob("*.*-info"))


class CurrentRuntime:
    name = "current"

    def __init__(self, options: RuntimeOptions) -> None:
        self._options = options

    def prepare(self, needs: Needs, progress: Progress) -> LocalEnvironment:
        inherited, notes = inheritable(os.environ)
        return LocalEnvironment(
            name="current",
            built=False,
            python=Path(sys.executable),
            bin_folder=Path(sysconfig.get_path("scripts")),
            directory=needs.workdir,
            inherited=inherited,
            identity=operators.identity(self._options, sys.executable, sys.version, *_installed()),
            overrides=Overrides(notes=notes),
        )

    def cancel(self) -> None:
        """There is never a build to give up."""

    def close(self) -> None:
        """It holds nothing open."""
