"""The process on a node: a local executor for each build that it is sent. It leaves nothing behind but caches."""

import contextlib
import os
import pickle
import queue
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from trainmatrix.base.errors import TrainmatrixError
from trainmatrix.base.processes import catch_interruptions
from trainmatrix.execution.builds import runtime_for
from trainmatrix.execution.executor import Assignment, Prepared, Unavailable, describe_machine
from trainmatrix.execution.sites.local import open_local
from trainmatrix.execution.sites.nodes.archives import stamp, unpack
from trainmatrix.execution.sites.nodes.messages import (
    AskFiles,
    AskRuntime,
    Close,
    NodeMessage,
    Open,
    Order,
    Request,
    fingerprint,
)
from trainmatrix.execution.sites.nodes.streams import LineStream
from trainmatrix.planning.hardware import Hardware, examine
from trainmatrix.stacks.needs import Overrides
from trainmatrix_kit.wire.homes import remove_abandoned

_POLL_SECONDS = 0.05
# Seconds without a word from the harness after which this node takes itself to be cut off, and cleans up.
_FORSAKEN_SECONDS = 60.0
# They describe the job step of this process, and frameworks would take them for a rank's.
_OF_THE_STEP = re.compile(r"SLURMD?_(?!JOB_ID$|CONF|TMPDIR$)|SRUN_|PMIX?_")
# The harness's reservations are the limit, and the node's own scheduler must not add another.
_NO_LIMIT = 4096


class _BuildRunner(threading.Thread):
    """Runs the cells of one suite and stack on this node."""

    def __init__(self, request: Open, send: Callable[[object], None]) -> None:
        super().__init__()
        self.assignments: queue.SimpleQueue[Assignment | Order] = queue.SimpleQueue()
        self.closed = threading.Event()
        self._request, self._send = request, send

    def run(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="trainmatrix-node-", ignore_cleanup_errors=True) as root:
                self._serve(Path(root))
        except Exception as error:  # whatever it was, the harness must learn that these cells will not finish
            reason = str(error) if isinstance(error, TrainmatrixError) else f"{type(error).__name__}: {error}"
            self._send(NodeMessage(self._request.build, Unavailable(self._request.build, reason)))

    def _serve(self, root: Path) -> None:
        request = self._request
        sent = request.plan.builds[request.build]
        build = unpack(request.archive, sent, root) if request.archive else sent
        given = dict(zip(build.stack.overrides, sent.stack.overrides, strict=True))
        settings, plan = request.settings.replace(jobs=_NO_LIMIT), replace(request.plan, builds={request.build: build})
        with open_local(settings, plan, request.run, keep_warm=True) as local:
            while not self.closed.is_set():
                while not self.assignments.empty():
                    work = self.assignments.get()
                    local.order(work.order) if isinstance(work, Order) else local.submit(work)
                message = local.poll(_POLL_SECONDS)
                if isinstance(message, Prepared):
                    message = replace(message, overrides=_as_given(message.overrides, given))
                if message:
                    self._send(NodeMessage(request.build, message))


def _as_given(overrides: Overrides, given: Mapping[str, str]) -> Overrides:
    """Name each --with as the user wrote it, and not by the place where this node unpacked it."""

    def restore(text: str) -> str:
        for here in sorted(given, key=len, reverse=True):
            text = text.replace(here, given[here])
        return text

    return replace(
        overrides,
        packages={name: restore(text) for name, text in overrides.packages.items()},
        displaced=tuple(map(restore, overrides.displaced)),
        notes=tuple(map(restore, overrides.notes)),
    )


def _runtime_name(request: AskRuntime, hardware: Hardware) -> str | TrainmatrixError:
    try:
        with runtime_for(request.settings, hardware, request.run) as runtime:
            return runtime.name
    except TrainmatrixError as error:
        return error


def serve(connection: Connection | LineStream) -> None:
    sending = threading.Lock()

    def send(what: object) -> None:
        # A signal that ends this process also kills its ranks, which is no news about their cells.
        with sending, contextlib.suppress(OSError):
            if not interruption.requested:
                connection.send_bytes(what if isinstance(what, bytes) else pickle.dumps(what))

    runners: dict[str, _BuildRunner] = {}
    started: list[_BuildRunner] = []
    with catch_interruptions() as interruption, contextlib.ExitStack() as stack, contextlib.suppress(EOFError, OSError):
        send(fingerprint())
        hardware = examine()
        send((hardware, describe_machine(hardware)))
        while not interruption.requested:
            if not connection.poll(0.5):
                if isinstance(connection, LineStream) and connection.silent_for > _FORSAKEN_SECONDS:
                    break
                continue
            if not (frame := connection.recv_bytes()):
                break
            request: Request = pickle.loads(frame)
            match request:
                case AskRuntime():
                    send(_runtime_name(request, hardware))
                case AskFiles():
                    send(all(path.exists() and stamp(path) == seen for path, seen in request.landmarks.items()))
                case Order():
                    runners[request.build].assignments.put(request)
                case Open():
                    runners[request.build] = _BuildRunner(request, send)
                    stack.callback(runners[request.build].closed.set)
                case Assignment():
                    runners[request.build].assignments.put(request)
                    # A runner starts with its first cell, since the local executor builds only what it has cells for.
                    if runners[request.build].ident is None:
                        runners[request.build].start()
                        started.append(runners[request.build])
                case Close():
                    runners[request.build].closed.set()
    # The connection closes with this process, which is how the harness knows that the node is clean.
    for runner in started:
        runner.join()
    # On a busy disk, a worker may have been killed before it had removed its folder.
    remove_abandoned(Path(tempfile.gettempdir()))


def _standard_streams() -> LineStream:
    for name in [*filter(_OF_THE_STEP.match, os.environ)]:
        del os.environ[name]
    stream = LineStream(0, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return stream


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])) if sys.argv[1:] else _standard_streams())
