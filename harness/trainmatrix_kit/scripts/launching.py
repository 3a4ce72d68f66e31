"""Starts a script's ranks as torchrun would, each with the probe, and ends them once they have reported."""

import contextlib
import json
import os
import pickle
import re
import select
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from trainmatrix_kit import probe
from trainmatrix_kit.exchange import FileExchange, publish
from trainmatrix_kit.launcher import LOOPBACK, rank_variables
from trainmatrix_kit.ports import reserve_ports
from trainmatrix_kit.probe.account import REQUEST, Account, Request
from trainmatrix_kit.probe.injection import STACK_SIGNAL
from trainmatrix_kit.wire.protocol import SCRIPT_PYTHON, describe_exit
from trainmatrix_kit.worker import processes

T = TypeVar("T")

_LAST_LINES, _LONGEST_LINE = 6, 4_000
# Seconds that other ranks get to show their own errors, after one has failed.
_GRACE = 1.0


class ScriptError(Exception):
    """The script did not get through its steps. `status` is the outcome of its cell."""

    def __init__(self, message: str, status: str = "crashed") -> None:
        super().__init__(message, status)
        self.message, self.status = message, status


class _Ended(NamedTuple):
    who: str
    account: Account | None
    last_output: str


class _Rank:
    def __init__(self, number: int, who: str, command: Sequence[str], env: Mapping[str, str], request: Request) -> None:
        self.number, self.who, self.file = number, who, Path(request.file)
        self.process = subprocess.Popen(
            command,
            env={**env, REQUEST: json.dumps(asdict(request))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert self.process.stdout
        self.output = self.process.stdout
        os.set_blocking(self.output.fileno(), False)
        self._lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._unfinished = b""

    def read(self) -> None:
        """Passes its output on to the cell's log. A progress bar ends its lines with a carriage return."""
        if self.output.closed or (data := self.output.read(1 << 20)) is None:
            return
        *lines, self._unfinished = re.split(rb"[\r\n]", self._unfinished + (data or b"\n"))
        self._unfinished = self._unfinished[-65_536:]
        for line in filter(str.strip, (line.decode(errors="replace") for line in lines)):
            self._lines.append(line)
            print(f"[rank {self.number}] {line}", flush=True)
        if not data:
            self.output.close()

    def last_output(self) -> str:
        self.read()
        lines = [*self._lines, *filter(None, [self._unfinished.decode(errors="replace")])]
        # A long line is left out whole, since a piece of a secret could not be masked.
        shown = [f"  {line}" if len(line) <= _LONGEST_LINE else "  (a long line)" for line in lines]
        return "\n".join(["its last output:", *shown]) if lines else "it printed nothing"

    def account(self) -> Account | None:
        return pickle.loads(self.file.read_bytes()) if self.file.exists() else None

    def stack(self) -> str:
        """The innermost frames of its main thread."""
        file = Path(f"{self.file}.stack")
        if not file.exists():
            return ""
        self.process.send_signal(STACK_SIGNAL)
        time.sleep(0.3)
        stack = file.read_text(errors="replace")
        print(f"[rank {self.number}] {stack}", flush=True)
        frames = [line.strip() for line in stack.rpartition("most recent call first")[2].splitlines()[1:]]
        own = [frame for frame in frames if not re.search(r"-packages/|/lib/python|trainmatrix_kit|<frozen", frame)]
        return next(iter(own or frames), "")


def run_script(
    words: Sequence[str],
    devices: int,
    variables: Mapping[str, str],
    request: Request,
    deadline: float,
    *,
    alike: bool,
    nodes: FileExchange,
) -> list[Account]:
    """`request.file` is a folder for the ranks' files. Unless they start `alike`, each rank has its own seed.

    Each process of `nodes` calls this and starts its node's ranks. All get the same accounts, or the same error.
    """
    python = os.environ.get(SCRIPT_PYTHON, sys.executable)
    env = {name: value for name, value in os.environ.items() if name not in ("PYTEST_CURRENT_TEST", "PYTEST_VERSION")}
    paths = [str(Path(probe.__file__).with_name("startup")), os.environ["PYTHONPATH"]]
    env |= {**variables, "PYTHONPATH": os.pathsep.join(paths)}
    per_node, spans = devices // nodes.processes, nodes.processes > 1
    address, failed = os.environ["MASTER_ADDR"] if spans else LOOPBACK, nodes.local_directory("script") / "failed"
    ranks: list[_Rank] = []
    with reserve_ports() as own_port:
        port = nodes.gather(own_port)[0]
        try:
            for number in range(nodes.rank * per_node, (nodes.rank + 1) * per_node):
                own = replace(request, file=f"{request.file}/{number}", seed=request.seed + (0 if alike else number))
                who = f"rank {number} of the script" + (f" on {socket.gethostname()}" if spans else "")
                its = env | rank_variables(number, devices, port, per_node, address)
                ranks.append(_Rank(number, who if devices > 1 else "the script", [python, "-u", *words], its, own))

            def ended() -> list[_Ended]:
                _wait(ranks, deadline, python, failed if spans else None)
                return [_Ended(rank.who, rank.account(), rank.last_output()) for rank in ranks]

            # No node ends its ranks before all have stopped, which would break the collectives of those behind.
            return _accounts(from_all(nodes, ended))
        finally:
            for rank in ranks:
                rank.process.kill()
                rank.process.wait()
                rank.read()
                rank.output.close()
            processes.end_descendants()


def from_all(nodes: FileExchange, work: Callable[[], list[T]]) -> list[T]:
    """What `work` returns on each node, joined. If it fails on one, all raise that error."""
    try:
        own: list[T] | ScriptError = work()
    except ScriptError as error:
        own = error
    joined = []
    for result in nodes.gather(own):
        if isinstance(result, ScriptError):
            raise result
        joined += result
    return joined


def _wait(ranks: Sequence[_Rank], deadline: float, python: str, failed_file: Path | None) -> None:
    """`failed_file` appears on every node once the script has failed on one. The others' errors only follow from it."""
    while not (failed_file and failed_file.exists()):
        _relay(ranks, 0.05)
        if failed := next((rank for rank in ranks if rank.process.poll()), None):
            if failed_file:
                publish(failed_file, None)
            end = time.monotonic() + _GRACE
            while time.monotonic() < end and any(not rank.output.closed for rank in ranks):
                _relay(ranks, 0.05)
            output = failed.last_output()
            where = f"\nit ran on {python}" if "ModuleNotFoundError" in output else ""
            raise ScriptError(f"{failed.who} {describe_exit(failed.process.returncode)}; {output}{where}")
        # A script that has fewer steps than were asked for reports as it exits, and its exit code counts.
        running = [rank for rank in ranks if rank.process.poll() is None and not Path(f"{rank.file}.stopped").exists()]
        if not running and not any(rank.process.returncode for rank in ranks):
            return
        if running and time.monotonic() > deadline:
            stuck = running[0]
            output, places = stuck.last_output(), [(rank.number, rank.stack()) for rank in running[:3]]
            lines = [f"rank {number} was at {place}" for number, place in places if place]
            raise ScriptError(
                "\n".join([f"{stuck.who} had not made its steps when time ran out; {output}", *lines]), "timed-out"
            )


def _relay(ranks: Sequence[_Rank], seconds: float) -> None:
    with contextlib.suppress(InterruptedError):
        select.select([rank.output for rank in ranks if not rank.output.closed], [], [], seconds)
    for rank in ranks:
        rank.read()


def _accounts(ranks: Sequence[_Ended]) -> list[Account]:
    accounts = []
    for rank in ranks:
        if rank.account is None or not rank.account.steps:
            raise ScriptError(f"{rank.who} {_why_no_step(rank.account)}; {rank.last_output}")
        accounts.append(rank.account)
    counts = [len(account.steps) for account in accounts]
    if min(counts) < max(counts):
        short = ranks[counts.index(min(counts))]
        raise ScriptError(
            f"{short.who} ended after step {min(counts)}, and others made {max(counts)} steps; {short.last_output}"
        )
    return accounts


def _why_no_step(account: Account | None) -> str:
    if account is None:
        return "ended without importing torch, or without Python's exit handlers; it must train in its own process"
    if account.overflowed:
        return "ended before its first optimizer step: every step overflowed and was skipped"
    if account.backward_passes:
        return "ended, and never stepped an optimizer after its backward passes"
    return "ended before its first backward pass or optimizer step; it must train in its own process"
