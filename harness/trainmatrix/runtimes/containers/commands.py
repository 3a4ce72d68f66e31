"""What Podman and Apptainer share: a container is a child process, and its streams are that process's."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from trainmatrix.runtimes.containers.specs import ContainerSpec
from trainmatrix.runtimes.interface import WorkerProcess, run_in_foreground
from trainmatrix.runtimes.interpreter import LocalWorker


class CommandLauncher(ABC):
    @abstractmethod
    def _prepared(self, spec: ContainerSpec) -> AbstractContextManager[tuple[list[str], dict[str, str]]]:
        """The command that runs the container, and its variables."""

    @contextmanager
    def worker(self, spec: ContainerSpec) -> Iterator[WorkerProcess]:
        with self._prepared(spec) as (command, env), closing(LocalWorker(command, Path("/"), env)) as process:
            yield process

    def shell(self, spec: ContainerSpec) -> int:
        with self._prepared(spec) as (command, env):
            return run_in_foreground(command, env, None)

    def close(self) -> None:  # noqa: B027
        """It holds nothing open."""
