"""One set of ranks, kept in step from check to check until they finish or a check goes wrong."""

import contextlib
import json
import math
import os
import selectors
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from trainmatrix_kit.cell import rank_variables
from trainmatrix_kit.channel import Message
from trainmatrix_kit.guests import guest_variables
from trainmatrix_kit.ports import reserve_ports
from trainmatrix_kit.protocol import RankReport
from trainmatrix_kit.worker import processes
from trainmatrix_kit.worker.ranks import Launcher, Rank, stacks_of
from trainmatrix_kit.worker.state import CellState
from trainmatrix_kit.worker.variables import cell_variables

# How long the others get to end a check that has failed on one rank. They are usually stuck waiting for it.
_AFTER_FAILURE = 2.0
# Longer, because the others may only be slow to reach the same skip, and stopping them fails the check.
_AFTER_SKIP = 30.0
# For the ranks of a `command` to write their results, once another has exited with an error.
_AFTER_COMMAND = 10.0


def _report(rank: int, outcome: Literal["error", "skipped", "stopped"], message: str, details: str = "") -> RankReport:
    return RankReport(rank=rank, outcome=outcome, message=message, details=details, seconds=0.0, notes={})


class Team:
    def __init__(self, cell: CellState, scratch: Path) -> None:
        self._cell, self._scratch = cell, scratch
        self._selector = selectors.PollSelector()
        self._launcher = Launcher(cell.run, cold=cell.cold, close=self._close_in_child)
        self._resources = contextlib.ExitStack()
        self._ranks: list[Rank] = []
        self._guests: list[Rank] = []
        self._host: Rank | None = None
        self._check: str | None = None
        self._check_began = 0.0
        self._reports: dict[int, RankReport] = {}
        self._give_up_at = math.inf
        self._spoilt = False

    def run(self) -> bool:
        """Returns whether checks remain that new ranks should run."""
        with self._resources:
            self._resources.callback(self._end_all)
            exits = self._resources.enter_context(processes.child_exits())
            self._watch(exits, lambda: os.read(exits, 4096))
            self._watch(self._cell.server.socket.fileno(), self._server_gone)
            self._start_ranks()
            while any(rank.code is None for rank in self._ranks):
                wait = min(self._cell.deadline, self._give_up_at) - time.monotonic()
                if wait <= 0:
                    break
                for key, _ in self._selector.select(min(wait, 3600)):
                    key.data()
                self._reap()
            return self._conclude()

    def _watch(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, handler)

    def _server_gone(self) -> None:
        raise ConnectionError("the worker has gone")

    def _close_in_child(self) -> None:
        self._cell.server.socket.close()
        for rank in self._ranks:
            if rank.channel:
                rank.channel.socket.close()

    def _start_ranks(self) -> None:
        port = self._resources.enter_context(reserve_ports())
        for number, log in enumerate(self._cell.logs):
            env = cell_variables(self._cell.run, self._scratch)
            if self._cell.run["launch"] == "ranks":
                env |= rank_variables(number, len(self._cell.logs), port)
            rank = self._launcher.start(number, self._scratch / f"rank-{number}", env, log, self._cell.ended)
            self._ranks.append(rank)
            self._watch(log.readable, log.read)
            if rank.channel:
                self._watch(rank.channel.socket.fileno(), partial(self._listen, rank))

    def _end_all(self) -> None:
        # Where descendants cannot be listed, their groups are all that there is to go by.
        for rank in (*self._ranks, *self._guests) if sys.platform != "linux" else ():
            processes.kill_group(rank.pid)
        processes.end_descendants()
        for rank in self._ranks:
            if rank.channel:
                rank.channel.socket.close()

    def _listen(self, rank: Rank) -> None:
        if not rank.channel:
            return
        lines = rank.channel.read()
        for line in lines or []:
            self._receive(rank, json.loads(line))
        if lines is None:
            self._hang_up(rank)

    def _hang_up(self, rank: Rank) -> None:
        if rank.channel:
            self._selector.unregister(rank.channel.socket.fileno())
            rank.channel.socket.close()
            rank.channel = None

    def _receive(self, rank: Rank, message: Message) -> None:
        match message["kind"]:
            case "broken":
                self._cell.crash(f"rank {rank.number} {message['reason']}")
                self._spoil()
            case "module-skipped" if message["name"] not in self._cell.ended:
                skipped = [_report(other.number, "skipped", message["reason"]) for other in self._ranks]
                self._cell.end_check(message["name"], skipped)
            case "collected":
                self._collected(rank, message["names"], message["deselected"])
            case "started" if self._check is None:
                self._check, self._check_began = message["name"], time.monotonic()
            case "report":
                self._reported({"rank": rank.number, **message["report"]})  # type: ignore[typeddict-item]
            case "waiting":
                rank.waiting = True
                if all(other.waiting for other in self._ranks):
                    self._release()
            case "guests":
                self._start_guests(rank, message["devices"], Path(message["errand"]))
            case "finished":
                rank.finished = True

    def _collected(self, rank: Rank, names: list[str], deselected: int) -> None:
        rank.collected = names
        if other := next((other for other in self._ranks if other.collected not in (None, names)), None):
            self._cell.crash(f"ranks {other.number} and {rank.number} collected different tests, or in another order")
            self._spoil()
        elif not names and not self._cell.ended and self._cell.status == "finished":
            if deselected:
                self._cell.status, self._cell.reason = "deselected", "none of its checks was selected"
            else:
                self._cell.crash("no test was collected")

    def _reported(self, report: RankReport) -> None:
        self._reports[report["rank"]] = report
        if report["outcome"] in ("failed", "error"):
            self._spoil()
        elif report["outcome"] == "skipped" and len(self._reports) == 1:
            self._give_up_at = min(self._give_up_at, time.monotonic() + _AFTER_SKIP)
        if len(self._reports) == len(self._ranks) and not self._spoilt:
            self._give_up_at = math.inf

    def _spoil(self) -> None:
        self._spoilt = True
        self._give_up_at = min(self._give_up_at, time.monotonic() + _AFTER_FAILURE)

    def _release(self) -> None:
        """Every rank has ended the check. After any disagreement their collectives may be out of step."""
        if len({report["outcome"] for report in self._reports.values()}) > 1:
            self._spoil()
        self._end_check()
        for rank in self._ranks:
            rank.waiting = False
            self._tell(rank, {"go": not self._spoilt})

    def _tell(self, rank: Rank, message: Message) -> None:
        if rank.channel:
            with contextlib.suppress(ConnectionError):
                rank.channel.send(message)

    def _end_check(self) -> None:
        if self._check is not None:
            self._cell.end_check(self._check, list(self._reports.values()))
        self._check, self._reports = None, {}

    def _start_guests(self, host: Rank, devices: int, errand: Path) -> None:
        port = self._resources.enter_context(reserve_ports())
        self._host = host
        for number in range(devices):
            env = cell_variables(self._cell.run, self._scratch) | guest_variables(number, devices, port, errand)
            log = self._cell.logs[host.number]
            self._guests.append(self._launcher.start(number, errand / f"guest-{number}", env, log, None))

    def _reap(self) -> None:
        ended = processes.reap()
        for rank in (*self._ranks, *self._guests):
            if rank.code is None and rank.pid in ended:
                rank.code = ended[rank.pid]
                if rank in self._ranks:
                    self._exited(rank, rank.code)
        if self._host and any(guest.code for guest in self._guests):
            for guest in self._guests:
                if guest.code is None:
                    processes.kill_group(guest.pid)
        if self._host and all(guest.code is not None for guest in self._guests):
            self._tell(self._host, {"codes": [guest.code for guest in self._guests]})
            self._host, self._guests = None, []

    def _exited(self, rank: Rank, code: int) -> None:
        if self._cell.run["command"]:
            if code < 0:
                self._cell.crash(f"rank {rank.number} {processes.describe_exit(code)}")
                self._spoil()
            elif code:
                self._give_up_at = min(self._give_up_at, time.monotonic() + _AFTER_COMMAND)
            return
        # Its last words may be unread, and a process that it left behind may hold the socket open.
        with contextlib.suppress(BlockingIOError):
            while rank.channel:
                rank.channel.socket.setblocking(False)
                self._listen(rank)
        self._hang_up(rank)
        remaining = set(rank.collected or ()) - set(self._cell.ended)
        orderly = rank.finished and rank.collected is not None and (not remaining and code in (0, 5))
        if orderly or (rank.finished and self._spoilt and code >= 0):
            return
        where = (
            f"during {self._check}" if self._check else "after its checks" if self._cell.ended else "before any check"
        )
        reason = f"rank {rank.number} {processes.describe_exit(code)} {where}"
        if rank.collected is None:
            reason += self._last_words(rank)
        self._cell.crash(reason)
        self._reports.pop(rank.number, None)
        self._reports = {rank.number: _report(rank.number, "error", reason), **self._reports}
        self._spoil()

    def _last_words(self, rank: Rank) -> str:
        log = self._cell.logs[rank.number]
        log.read()
        lines = log.content().decode(errors="replace").strip().splitlines()
        return f": {lines[-1].removeprefix('E ').strip()[:500]}" if lines else ""

    def _conclude(self) -> bool:
        cell, check = self._cell, self._check
        timed_out = any(rank.code is None for rank in self._ranks) and time.monotonic() >= cell.deadline
        stuck = [rank for rank in self._ranks if check and rank.number not in self._reports]
        stacks = stacks_of(self._ranks if timed_out else stuck)
        for rank in stuck:
            cause = "time ran out" if timed_out else "another rank had left the check"
            report = _report(rank.number, "stopped", f"stopped because {cause}", stacks.get(str(rank.number), ""))
            self._reports[rank.number] = report | {"seconds": time.monotonic() - self._check_began}
        self._end_check()
        if cell.run["command"]:
            cell.exit_codes = [-9 if rank.code is None else rank.code for rank in self._ranks]
            left = next((rank for rank in self._ranks if rank.code), None)
            if left and any(rank.code is None for rank in self._ranks):
                cell.crash(f"rank {left.number}'s command exited with code {left.code}, and the others did not end")
        if timed_out:
            cell.status, cell.stacks = "timed-out", stacks
            cell.reason = f"over its limit of {cell.run['timeout']:g} s" + (f" during {check}" if check else "")
            return False
        planned = self._ranks[0].collected or []
        remaining = set(planned) - set(cell.ended)
        # New ranks are worth starting only if these got somewhere.
        return bool(remaining) and len(remaining) < len(planned)
