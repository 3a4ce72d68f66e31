"""The server: imports the framework, forks a supervisor for each cell, and passes their messages to the host."""

import contextlib
import json
import os
import selectors
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmatrix_kit.wire.protocol import SCRIPT_PYTHON, Cancel, Done, Go, Ready, Run, Start, describe_exit
from trainmatrix_kit.worker import preload, processes, variables
from trainmatrix_kit.worker.channel import Channel, Lines, encode
from trainmatrix_kit.worker.imported import WatchedPackages
from trainmatrix_kit.worker.operator_locks import unlock_operators
from trainmatrix_kit.worker.supervisor import supervise


@dataclass
class _Supervisor:
    pid: int
    ticket: int
    channel: Channel
    done: bool = False


def serve(requests: int, home: Path) -> int:
    # Move the protocol off stdin and stdout, so that an import which prints or reads cannot disturb it.
    replies = os.dup(1)
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    processes.adopt_orphans()
    processes.use_batch_scheduling()
    variables.prepare_worker(home)
    _Server(requests, replies, home).run()
    return 0


class _Server:
    def __init__(self, requests: int, replies: int, home: Path) -> None:
        self._requests, self._replies, self._home = requests, replies, home
        self._selector = selectors.PollSelector()
        self._supervisors: dict[int, _Supervisor] = {}
        self._cold = False
        self._watched = WatchedPackages([])

    def run(self) -> None:
        self._selector.register(self._requests, selectors.EVENT_READ)
        lines = Lines()
        while True:
            for key, _ in self._selector.select():
                if key.data:
                    self._relay(key.data)
                elif data := os.read(self._requests, 65536):
                    for request in map(json.loads, lines.feed(data)):
                        self._obey(request)
                else:
                    return

    def _reply(self, message: Mapping[str, Any]) -> None:
        processes.write_all(self._replies, encode(message))

    def _obey(self, request: Start | Run | Go | Cancel) -> None:
        if request["kind"] == "start":
            return self._start(request)
        if request["kind"] == "run":
            return self._fork(request)
        for supervisor in self._supervisors.values():
            if supervisor.ticket == request["ticket"]:
                with contextlib.suppress(ConnectionError):
                    supervisor.channel.send(request)

    def _start(self, start: Start) -> None:
        if not start.get("spans"):
            variables.keep_to_loopback()
        unlock_operators()
        with preload.time_limit(start["timeout"]):
            preload.preload(start["preload"], start["frameworks"])
            cold = preload.why_forking_is_unsafe()
        variables.forget_graph_cache(self._home)
        self._cold, self._watched = cold is not None, WatchedPackages(start["overrides"])
        python, packages = preload.describe_stack(os.environ.get(SCRIPT_PYTHON))
        self._reply(Ready(kind="ready", python=python, packages=packages, cold=cold))

    def _fork(self, run: Run) -> None:
        ours, theirs = socket.socketpair()

        def child() -> int:
            for connection in (ours, *(other.channel.socket for other in self._supervisors.values())):
                connection.close()
            os.close(self._requests)
            os.close(self._replies)
            return supervise(run, Channel(theirs), self._home, self._watched, cold=self._cold)

        supervisor = _Supervisor(processes.fork(child), run["ticket"], Channel(ours))
        theirs.close()
        self._supervisors[supervisor.pid] = supervisor
        self._selector.register(ours, selectors.EVENT_READ, supervisor)

    def _relay(self, supervisor: _Supervisor) -> None:
        lines = supervisor.channel.read()
        for line in lines or []:
            supervisor.done |= line.startswith(b'{"kind":"done"')
            processes.write_all(self._replies, line + b"\n")
        if lines is None:
            self._reap(supervisor)

    def _reap(self, supervisor: _Supervisor) -> None:
        self._selector.unregister(supervisor.channel.socket)
        supervisor.channel.socket.close()
        del self._supervisors[supervisor.pid]
        code = os.waitstatus_to_exitcode(os.waitpid(supervisor.pid, 0)[1])
        if not supervisor.done:
            processes.end_descendants(keep=self._supervisors)
            reason = f"the process that supervised its ranks {describe_exit(code)}"
            print(reason, file=sys.stderr)
            self._reply(
                Done(kind="done", ticket=supervisor.ticket, status="crashed", reason=reason, stacks={}, exit_codes=[])
            )
