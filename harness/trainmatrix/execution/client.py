"""The host's end of one worker: starts it, writes to it and reads from it, all off the caller's thread."""

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainmatrix.runtimes.base import Environment, WorkerProcess
from trainmatrix_kit import protocol

_KINDS = ("ready", "check", "file", "done")


@dataclass(frozen=True, kw_only=True)
class Ended:
    """The last thing heard of a worker. It and all that it started are gone."""

    ending: str = "it was stopped"
    log: str = ""
    # Set if it was the runtime that failed, rather than the worker.
    error: Exception | None = None


Said = protocol.Ready | protocol.CheckEnded | protocol.File | protocol.Done | Ended


class Client:
    def __init__(
        self,
        environment: Environment,
        env: Mapping[str, str],
        gpus: Sequence[str],
        start: protocol.Start,
        hear: Callable[["Client", Said], None],
    ) -> None:
        """`hear` is called from another thread, and may block to hold the worker back."""
        self._hear = hear
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._stop = threading.Event()
        self.send(start)
        self._thread = threading.Thread(target=self._serve, args=(environment, env, gpus), daemon=True)
        self._thread.start()

    def send(self, request: protocol.Start | protocol.Run) -> None:
        self._outbox.put(json.dumps(request).encode() + b"\n")

    def stop(self) -> None:
        """Returns at once; `Ended` follows."""
        self._stop.set()

    def join(self, seconds: float) -> None:
        self._thread.join(max(seconds, 0))

    def _serve(self, environment: Environment, env: Mapping[str, str], gpus: Sequence[str]) -> None:
        try:
            with environment.worker(env, gpus) as process:
                ended = self._converse(process)
        except Exception as error:
            ended = Ended(error=error)
        self._hear(self, ended)

    def _converse(self, process: WorkerProcess) -> Ended:
        stopper = threading.Thread(target=self._stop_when_asked, args=(process,), daemon=True)
        stopper.start()
        threading.Thread(target=self._write, args=(process,), daemon=True).start()
        try:
            for line in process.lines():
                if (said := _parse(line)) is not None:
                    self._hear(self, said)
            return Ended() if self._stop.is_set() else Ended(ending=process.ending(), log=process.log())
        finally:
            self._outbox.put(None)
            self._stop.set()
            stopper.join()

    def _stop_when_asked(self, process: WorkerProcess) -> None:
        self._stop.wait()
        process.stop()

    def _write(self, process: WorkerProcess) -> None:
        # The reader learns of a worker that has gone.
        with contextlib.suppress(OSError):
            while (line := self._outbox.get()) is not None:
                process.send(line)


def _parse(line: bytes) -> Any:
    """None for what is no message, such as the banner of an image's entry point."""
    try:
        said = json.loads(line)
    except ValueError:
        return None
    return said if isinstance(said, dict) and said.get("kind") in _KINDS else None
