"""The host's end of one worker: its connection, its cells, and their outcomes if it ends too soon."""

import contextlib
import json
import math
import queue
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainmatrix.execution.executor import Assignment, Lost
from trainmatrix.runtimes.interface import Ending, Environment, WorkerProcess
from trainmatrix_kit.wire import protocol

_KINDS = ("ready", "check", "file", "output", "waiting", "done")

# A short --timeout is meant for cells, and must not fail a framework's import, which takes seconds.
LEAST_IMPORT_SECONDS = 30.0
# A worker enforces the time limits itself. If it is this many seconds past one, it counts as stuck.
OVERDUE_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class WorkerEnded:
    """The last message about a worker. It and all that it started are gone."""

    # None if the host stopped the worker.
    ending: Ending | None = None
    log: str = ""
    # Set if it was the runtime that failed, rather than the worker.
    error: Exception | None = None

    @property
    def code(self) -> int | None:
        return self.ending.code if self.ending else None

    def __str__(self) -> str:
        return f"it {self.ending or 'was stopped'}"


WorkerOutput = protocol.Ready | protocol.AboutCell | WorkerEnded


class WorkerConnection:
    def __init__(
        self,
        environment: Environment,
        env: Mapping[str, str],
        gpus: Sequence[str],
        start: protocol.Start,
        receive: Callable[["WorkerConnection", WorkerOutput], None],
    ) -> None:
        """`receive` is called from another thread, and may block to hold the worker back."""
        self._receive, self._spans = receive, start.get("spans", False)
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._stop = threading.Event()
        self.send(start)
        self._thread = threading.Thread(target=self._serve, args=(environment, env, gpus), daemon=True)
        self._thread.start()

    def send(self, request: protocol.Start | protocol.Run | protocol.Go | protocol.Cancel) -> None:
        self._outbox.put(json.dumps(request).encode() + b"\n")

    def stop(self) -> None:
        """Returns at once; `WorkerEnded` follows."""
        self._stop.set()

    def join(self, seconds: float) -> None:
        self._thread.join(max(seconds, 0))

    def _serve(self, environment: Environment, env: Mapping[str, str], gpus: Sequence[str]) -> None:
        try:
            with environment.worker(env, gpus, spans=self._spans) as process:
                ended = self._exchange(process)
        except Exception as error:
            ended = WorkerEnded(error=error)
        self._receive(self, ended)

    def _exchange(self, process: WorkerProcess) -> WorkerEnded:
        stopper = threading.Thread(target=self._stop_when_asked, args=(process,), daemon=True)
        stopper.start()
        threading.Thread(target=self._write, args=(process,), daemon=True).start()
        try:
            for line in process.lines():
                if (message := _parse(line)) is not None:
                    self._receive(self, message)
            return WorkerEnded() if self._stop.is_set() else WorkerEnded(ending=process.ending(), log=process.log())
        finally:
            self._outbox.put(None)
            self._stop.set()
            stopper.join()

    def _stop_when_asked(self, process: WorkerProcess) -> None:
        self._stop.wait()
        process.stop()

    def _write(self, process: WorkerProcess) -> None:
        # A write to a worker that has ended is ignored, since the reading thread reports that end.
        with contextlib.suppress(OSError):
            while (line := self._outbox.get()) is not None:
                process.send(line)


def _parse(line: bytes) -> Any:
    """Returns None for a line that is not a message, such as the banner of an image's entry point."""
    try:
        message = json.loads(line)
    except ValueError:
        return None
    return message if isinstance(message, dict) and message.get("kind") in _KINDS else None


@dataclass(kw_only=True)
class Worker:
    build: str
    connection: WorkerConnection
    import_seconds: float
    # Whether it is for cells that span nodes.
    spans: bool = False
    # Set for a worker that runs a single cell: that cell's request, which is sent once the worker is ready.
    request: protocol.Run | None = None
    ready: bool = False
    retired: bool = False
    stuck: bool = False
    assignments: dict[int, Assignment] = field(default_factory=dict)
    # The cells in which a check has already gone wrong.
    failing: set[int] = field(default_factory=set)
    started: float = field(default_factory=time.monotonic)
    _deadlines: dict[int, float] = field(default_factory=dict)

    def run(self, assignment: Assignment, request: protocol.Run) -> None:
        self.assignments[assignment.ticket] = assignment
        self.connection.send(request)
        # A part waits for the other nodes, which may still be building, and its time counts from its order.
        if not assignment.part:
            self._deadlines[assignment.ticket] = time.monotonic() + assignment.planned.timeout

    def order(self, order: protocol.Go | protocol.Cancel) -> None:
        seconds = self.assignments[order["ticket"]].planned.timeout if order["kind"] == "go" else 0.0
        self._deadlines[order["ticket"]] = time.monotonic() + seconds
        self.connection.send(order)

    def release(self, ticket: int) -> None:
        del self.assignments[ticket]
        self._deadlines.pop(ticket, None)
        self.failing.discard(ticket)

    def retire(self) -> None:
        self.retired = True
        self.connection.stop()

    def remove_shared_folders(self) -> None:
        """Once it has ended: those of the cells that it did not finish."""
        for part in (assignment.part for assignment in self.assignments.values()):
            if part and part["shared"]:
                shutil.rmtree(part["shared"], ignore_errors=True)

    def is_overdue(self) -> bool:
        due = min(self._deadlines.values(), default=math.inf) if self.ready else self.started + self.import_seconds
        return time.monotonic() > due + OVERDUE_SECONDS

    def import_timed_out(self, ended: WorkerEnded) -> bool:
        return not self.ready and (self.stuck or ended.code == protocol.IMPORT_TIMED_OUT)

    def lost(self, assignment: Assignment, ended: WorkerEnded) -> Lost:
        if self.import_timed_out(ended):
            # All ranks are forked from the one process that hung, so its stack is each rank's.
            stacks = {str(rank): ended.log for rank in range(assignment.planned.ranks) if ended.log}
            reason = f"its worker's imports took more than {self.import_seconds:g} s"
            return Lost(ticket=assignment.ticket, status="timed-out", reason=reason, log=ended.log, stacks=stacks)
        if self.stuck:
            limit = assignment.planned.timeout
            reason = f"its worker stopped answering, and was ended after the cell's limit of {limit:g} s"
            return Lost(ticket=assignment.ticket, status="timed-out", reason=reason, log=ended.log)
        if self.ready:
            reason = f"its worker died ({ended})"
        else:
            last_line = [line.strip() for line in ended.log.splitlines() if line.strip()][-1:]
            reason = ": ".join([f"its worker could not start ({ended})", *last_line])
        return Lost(ticket=assignment.ticket, status="crashed", reason=reason, log=ended.log)
