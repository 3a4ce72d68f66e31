"""One group of a cell's ranks. They are synchronized after each check, until they finish or a check fails."""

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
from typing import cast

from trainmatrix_kit.launcher import rank_variables
from trainmatrix_kit.ports import reserve_ports
from trainmatrix_kit.resizing import extra_rank_variables
from trainmatrix_kit.wire.protocol import SESSION_TEARDOWN, RankReport, describe_exit
from trainmatrix_kit.worker import processes
from trainmatrix_kit.worker.channel import Message
from trainmatrix_kit.worker.check import LONG_GRACE, SHORT_GRACE, OpenCheck, report_for
from trainmatrix_kit.worker.ranks import Launcher, Rank, stacks_of
from trainmatrix_kit.worker.state import OUTPUT_SECONDS, CellState
from trainmatrix_kit.worker.variables import cell_variables

# Seconds that the ranks of a `command` get to write their results after another has exited with an error.
_COMMAND_GRACE = 10.0
# pytest's exit codes for a session that passed or had no test, and for one that failed or was told to stop.
_PASSED, _FAILED = (0, 5), (1, 2)


class RankGroup:
    def __init__(self, cell: CellState, scratch: Path) -> None:
        self._cell, self._scratch = cell, scratch
        self._selector = selectors.PollSelector()
        self._launcher = Launcher(cell.run, cell.watched.modules, cold=cell.cold, close=self._close_in_child)
        self._resources = contextlib.ExitStack()
        self._ranks: list[Rank] = []
        self._extra_ranks: list[Rank] = []
        self._failed = False
        self._requester: Rank | None = None
        self._check: OpenCheck | None = None
        self._last: OpenCheck | None = None
        self._teardown_errors: list[RankReport] = []
        self._stop_at = math.inf
        self._stopping = False

    def run(self) -> bool:
        """Returns whether checks remain that new ranks should run."""
        with self._resources:
            self._resources.callback(self._end_all)
            exits = self._resources.enter_context(processes.child_exits())
            self._watch(exits, lambda: os.read(exits, 4096))
            self._watch(self._cell.server.socket.fileno(), self._server_gone)
            self._start_ranks()
            while any(rank.code is None for rank in self._ranks):
                check_ends = self._check.stop_at if self._check else math.inf
                wait = min(self._cell.deadline, self._stop_at, check_ends) - time.monotonic()
                if wait <= 0:
                    break
                for key, _ in self._selector.select(min(wait, OUTPUT_SECONDS)):
                    key.data()
                self._cell.send_output()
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
            env["TRAINMATRIX_DEADLINE"] = repr(self._cell.deadline)
            if self._cell.run["launch"] == "ranks":
                env |= rank_variables(number, len(self._cell.logs), port)
            rank = self._launcher.start(number, self._scratch / f"rank-{number}", env, log, self._cell.ended)
            self._ranks.append(rank)
            self._watch(log.readable, log.read)
            if rank.channel:
                self._watch(rank.channel.socket.fileno(), partial(self._listen, rank))

    def _end_all(self) -> None:
        # Outside Linux descendants cannot be listed, so the ranks' process groups are killed instead.
        for rank in (*self._ranks, *self._extra_ranks) if sys.platform != "linux" else ():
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
            self._close_channel(rank)

    def _close_channel(self, rank: Rank) -> None:
        if rank.channel:
            self._selector.unregister(rank.channel.socket.fileno())
            rank.channel.socket.close()
            rank.channel = None

    def _receive(self, rank: Rank, message: Message) -> None:
        def own(report: Message) -> RankReport:
            return cast(RankReport, {"rank": rank.number, **report})

        match message["kind"]:
            case "broken":
                self._cell.crash(f"rank {rank.number} {message['reason']}")
                self._stop_within(SHORT_GRACE)
            case "module-skipped" if message["name"] not in self._cell.ended:
                skipped = [report_for(other.number, "skipped", message["reason"]) for other in self._ranks]
                skipped[0]["notes"] = message["notes"]
                self._cell.end_check(message["name"], skipped)
            case "collected":
                self._cell.marks = message["marks"]
                self._collected(rank, message["names"], message["deselected"])
            case "started" if self._check is None:
                self._check = OpenCheck(self._cell, message["name"])
            case "report" if self._check:
                self._check.add(own(message["report"]), unfinished=message.get("unfinished", False))
            case "further" if self._check:
                self._check.add_further(message["part"], own(message["report"]))
            case "body-ended" if self._check:
                self._check.end_body(rank.number)
            case "rerun" if self._check:
                self._check.rerun(rank.number, [own(report) for report in message["reports"]])
            case "waiting":
                rank.waiting = True
                if all(other.waiting for other in self._ranks):
                    self._release()
            case "extra-ranks":
                self._start_extra_ranks(rank, message["devices"], Path(message["folder"]))
            case "finished":
                rank.expected = message["code"]
                self._teardown_errors += [own(message["report"])] if message["report"] else []
                self._cell.origins |= message["origins"]
                self._cell.packages.update(message["packages"])
                self._cell.hidden |= message["hidden"]
                self._cell.alone.append(message["alone"])

    def _collected(self, rank: Rank, names: list[str], deselected: int) -> None:
        rank.collected = names
        if other := next((other for other in self._ranks if other.collected not in (None, names)), None):
            self._cell.crash(f"ranks {other.number} and {rank.number} collected different tests, or in another order")
            self._stop_within(SHORT_GRACE)
        elif not names and not self._cell.ended and self._cell.status == "finished":
            if deselected:
                self._cell.status, self._cell.reason = "deselected", "none of its checks was selected"
            else:
                self._cell.crash("no test was collected")

    def _stop_within(self, seconds: float) -> None:
        """These ranks run no more checks, and get this long to end."""
        self._stopping = True
        self._stop_at = min(self._stop_at, time.monotonic() + seconds)

    def _release(self) -> None:
        """Called when every rank has ended the check. Tells them whether to go on."""
        if self._check and self._check.needs_new_ranks:
            self._stop_within(LONG_GRACE)
        self._end_check()
        for rank in self._ranks:
            rank.waiting = False
            self._send(rank, {"go": not self._stopping})

    def _send(self, rank: Rank, message: Message) -> None:
        if rank.channel:
            with contextlib.suppress(ConnectionError):
                rank.channel.send(message)

    def _end_check(self) -> None:
        if self._check:
            self._check.end()
            self._failed |= self._check.failed
            self._check, self._last = None, self._check

    def _start_extra_ranks(self, requester: Rank, devices: int, folder: Path) -> None:
        port = self._resources.enter_context(reserve_ports())
        self._requester = requester
        for number in range(devices):
            env = cell_variables(self._cell.run, self._scratch) | extra_rank_variables(number, devices, port, folder)
            log = self._cell.logs[requester.number]
            self._extra_ranks.append(self._launcher.start(number, folder / f"extra-{number}", env, log, None))

    def _reap(self) -> None:
        ended = processes.reap()
        for rank in (*self._ranks, *self._extra_ranks):
            if rank.code is None and rank.pid in ended:
                rank.code = ended[rank.pid]
                if rank in self._ranks:
                    self._exited(rank, rank.code)
        if self._requester and any(extra.code for extra in self._extra_ranks):
            for extra in self._extra_ranks:
                if extra.code is None:
                    processes.kill_group(extra.pid)
        if self._requester and all(extra.code is not None for extra in self._extra_ranks):
            self._send(self._requester, {"codes": [extra.code for extra in self._extra_ranks]})
            self._requester, self._extra_ranks = None, []

    def _exited(self, rank: Rank, code: int) -> None:
        if self._cell.run["command"]:
            if code < 0:
                self._cell.crash(f"rank {rank.number} {describe_exit(code)}")
                self._stop_within(SHORT_GRACE)
            elif code:
                self._stop_at = min(self._stop_at, time.monotonic() + _COMMAND_GRACE)
            return
        # Read its last messages without blocking, because a process that it left behind may hold the socket open.
        with contextlib.suppress(BlockingIOError):
            while rank.channel:
                rank.channel.socket.setblocking(False)
                self._listen(rank)
        self._close_channel(rank)
        if self._exited_cleanly(rank, code):
            return
        log = self._cell.logs[rank.number]
        with contextlib.suppress(FileNotFoundError):
            if rank.collected is not None and code != rank.expected:
                log.read()
                log.add(rank.late_errors.read_bytes())
        if self._check:
            where = f"during {self._check.name}"
        elif code != rank.expected and rank.expected is not None:
            where = "while its interpreter shut down"
        else:
            where = "after its checks" if self._cell.ended else "before any check"
        reason = f"rank {rank.number} {describe_exit(code)} {where}"
        if rank.collected is None and (last_line := log.last_line()):
            reason += f": {last_line}"
        self._cell.crash(reason)
        if self._check:
            self._check.died(rank.number, reason)
        self._stop_within(SHORT_GRACE)

    def _exited_cleanly(self, rank: Rank, code: int) -> bool:
        """Whether the rank exited between checks, with an exit code that its check results explain."""
        if code != rank.expected or rank.collected is None or self._check:
            return False
        if self._stopping:
            return code in (*_PASSED, *_FAILED)
        reported = self._last and any(report["rank"] == rank.number for report in self._teardown_errors)
        explained = code in _PASSED or reported or (self._failed and code in _FAILED)
        return set(rank.collected) <= set(self._cell.ended) and bool(explained)

    def _conclude(self) -> bool:
        cell, check = self._cell, self._check
        alive = [rank for rank in self._ranks if rank.code is None]
        timed_out = bool(alive) and time.monotonic() >= cell.deadline
        stuck = [rank for rank in self._ranks if check and rank.number not in check.reports]
        stacks = stacks_of(self._ranks if timed_out else stuck)
        if check:
            check.stop("time ran out" if timed_out else "another rank had left the check", stacks)
        elif alive and self._last and self._last.run_can_pass:
            cell.crash(f"rank {alive[0].number} had not ended {LONG_GRACE:g} s after {self._last.name}")
        self._end_check()
        if self._teardown_errors and self._last:
            cell.send_check(self._last.name, self._teardown_errors, part=SESSION_TEARDOWN)
        if cell.run["command"]:
            cell.exit_codes = [-9 if rank.code is None else rank.code for rank in self._ranks]
            left = next((rank for rank in self._ranks if rank.code), None)
            if left and any(rank.code is None for rank in self._ranks):
                cell.crash(f"rank {left.number}'s command exited with code {left.code}, and the others did not end")
        if timed_out:
            cell.status, cell.stacks = "timed-out", stacks
            cell.reason = f"over its limit of {cell.run['timeout']:g} s" + (f" during {check.name}" if check else "")
            return False
        planned = self._ranks[0].collected or []
        remaining = set(planned) - set(cell.ended)
        # Start new ranks only if these ended at least one check. Otherwise the restarts would never end.
        return bool(remaining) and len(remaining) < len(planned)
