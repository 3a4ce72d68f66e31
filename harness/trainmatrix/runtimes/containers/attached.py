"""A worker in a Docker container, whose standard streams go through the engine's attach socket."""

import queue
import signal
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from docker.errors import DockerException

from trainmatrix.base.errors import MachineryError
from trainmatrix.runtimes.containers.engine import Engine, asking
from trainmatrix.runtimes.containers.launching import Containers, orphaned_containers, remove
from trainmatrix.runtimes.containers.specs import ContainerSpec
from trainmatrix.runtimes.interface import Ending, Tail, WorkerProcess, run_in_foreground

_HEADER = struct.Struct(">BxxxL")
_STDOUT = 1


class DockerLauncher:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._containers = engine, Containers(engine)
        # A container that was never started cannot remove itself when the run that created it is killed.
        for container in orphaned_containers(engine, status="created"):
            remove(engine, container)

    @contextmanager
    def worker(self, spec: ContainerSpec) -> Iterator[WorkerProcess]:
        with self._containers.created(spec) as container, closing(AttachedWorker(self._engine, container)) as worker:
            yield worker

    def shell(self, spec: ContainerSpec) -> int:
        with self._containers.created(spec) as container:
            return run_in_foreground(
                [*self._engine.command, "start", "--attach", "--interactive", container], None, None
            )

    def close(self) -> None:
        self._containers.close()
        self._engine.api.close()


class AttachedWorker:
    """Starts the container. If this process dies the socket closes, the worker sees its input end, and exits."""

    def __init__(self, engine: Engine, container: str) -> None:
        self._engine = engine
        self._container = container
        self._log = Tail()
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._exit_code: int | None = None
        self._out_of_memory = False
        self._gone = threading.Event()
        with asking("attach to a container"):
            # The container removes itself as it ends, so its exit code comes only from the engine's events.
            self._events = engine.api.events(filters={"container": container}, decode=True)
            threading.Thread(target=self._watch, daemon=True).start()
            self._stream: Any = engine.api.attach_socket(container, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
        self._socket: socket.socket = getattr(self._stream, "_sock", self._stream)
        self._socket.settimeout(None)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        try:
            with asking("start a container"):
                engine.api.start(container)
        except BaseException:
            self.close()
            raise

    def send(self, line: bytes) -> None:
        with self._sending:
            if not self._reader.is_alive():
                raise BrokenPipeError("the container has ended")
            self._socket.sendall(line)

    def lines(self) -> Iterator[bytes]:
        yield from iter(self._lines.get, None)
        self._lines.put(None)

    def log(self) -> str:
        return self._log.text()

    def ending(self) -> Ending:
        self._gone.wait(10)
        code = self._exit_code
        if code is None:
            raise MachineryError("the Docker engine stopped answering while a container ran")
        return Ending(code, self._out_of_memory and code == 128 + signal.SIGKILL)

    def stop(self) -> None:
        if not self._gone.is_set():
            # In a thread, because an engine that hangs must not hold up the end of the run.
            threading.Thread(target=remove, args=(self._engine, self._container), daemon=True).start()
            self._gone.wait(2.8)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.stop()
        self._gone.wait(2)
        self._reader.join(1)
        with suppress(OSError, DockerException):
            self._events.close()
        with suppress(OSError):
            self._stream.close()
            self._socket.close()

    def _watch(self) -> None:
        with suppress(OSError, ValueError):
            for event in self._events:
                action = event.get("Action")
                if action == "oom":
                    self._out_of_memory = True
                elif action == "die":
                    attributes = event["Actor"]["Attributes"]
                    self._exit_code = int(attributes.get("exitCode") or attributes.get("containerExitCode") or 0)
                elif action in ("destroy", "remove"):
                    break
        self._gone.set()

    def _read(self) -> None:
        pending = bytearray()
        with suppress(OSError, ValueError), self._socket.makefile("rb") as frames:
            while len(header := frames.read(_HEADER.size)) == _HEADER.size:
                stream, size = _HEADER.unpack(header)
                chunk = frames.read(size)
                if stream != _STDOUT:
                    self._log.add(chunk)
                    continue
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    self._lines.put(bytes(pending) + end + b"\n")
                    pending.clear()
                pending += rest
        self._lines.put(None)
