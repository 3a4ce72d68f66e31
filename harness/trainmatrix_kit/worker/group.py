"""One group of a cell's ranks. They are synchronized after each check, until they finish or a check fails."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from trainmatrix_kit.launcher import LOOPBACK
from trainmatrix_kit.ports import reserve_ports
from trainmatrix_kit.wire.protocol import SESSION_TEARDOWN, RankReport, describe_exit
from trainmatrix_kit.worker.channel import Message
from trainmatrix_kit.worker.check import LONG_GRACE, SHORT_GRACE, OpenCheck, report_for
from trainmatrix_kit.worker.node_ranks import NodeRanks
from trainmatrix_kit.worker.operator_locks import unlock_operators
from trainmatrix_kit.worker.state import OUTPUT_SECONDS, CellState

# Seconds that the ranks of a `command` get to write their results after another has exited with an error.
_COMMAND_GRACE = 10.0
# Seconds that other nodes get to send their ranks' stacks, and to end their ranks.
_STACKS_SECONDS, _END_SECONDS = 5.0, 15.0
# pytest's exit codes for a session that passed or had no test, and for one that failed or was told to stop.
_PASSED, _FAILED = (0, 5), (1, 2)


@dataclass
class _Rank:
    number: int
    code: int | None = None
    collected: list[str] | None = None
    waiting: bool = False
    # The exit code that the rank's check results explain. It is known once pytest has returned.
    expected: int | None = None
    # The seconds of each phase that it has been through.
    phases: dict[str, float] = field(default_factory=dict)


class RankGroup:
    def __init__(self, cell: CellState, number: int) -> None:
        """`number` counts the cell's groups, from 1."""
        self._cell, self._number = cell, number
        self._events: deque[tuple[int, Message]] = deque()
        self._here = NodeRanks(cell, partial(self._note, 0))
        self._resources = contextlib.ExitStack()
        self._ranks = [_Rank(number) for number in range(cell.size)]
        self._extra_codes: list[int | None] = []
        self._failed = False
        self._requester: _Rank | None = None
        self._check: OpenCheck | None = None
        self._last: OpenCheck | None = None
        self._teardown_errors: list[RankReport] = []
        self._stop_at = math.inf
        self._stopping = False
        self._began = time.monotonic()
        self._released: float | None = None

    def run(self) -> bool:
        """Returns whether checks remain that new ranks should run."""
        cell = self._cell
        with self._resources:
            self._resources.callback(unlock_operators)
            self._resources.callback(self._here.end)
            self._start_ranks()
            while any(rank.code is None for rank in self._ranks) and not cell.given_up:
                check_ends = self._check.stop_at if self._check else math.inf
                wait = min(cell.deadline, self._stop_at, check_ends) - time.monotonic()
                if wait <= 0:
                    break
                cell.loop.turn(0 if self._events else min(wait, OUTPUT_SECONDS))
                while self._events:
                    self._handle(self._events.popleft()[1])
                cell.send_output(self._check.name if self._check else "")
                if lost := next((node for node, peer in cell.peers.items() if not peer.open), None):
                    cell.give_up(f"the connection between {cell.name} and {cell.names[lost]} was lost")
            self._count_phases()
            more = self._conclude()
            ended = self._ask({"kind": "end"}, "ended", _END_SECONDS)
            if late := [name for node, name in enumerate(cell.names) if node not in ended]:
                cell.give_up(f"{late[0]} did not end its ranks when it was told to")
            return more and not cell.given_up

    def _count_phases(self) -> None:
        """The ranks wait for each other, so each phase takes as long as on the slowest."""
        names = {name for rank in self._ranks for name in rank.phases}
        seconds = {name: max(rank.phases.get(name, 0.0) for rank in self._ranks) for name in names}
        if self._released and not self._check:
            seconds["shutdown"] = time.monotonic() - self._released
        if "start" in seconds:
            for name, value in {**seconds, "starts": 1}.items():
                self._cell.phases[name] = round(self._cell.phases.get(name, 0) + value, 3)

    def _start_ranks(self) -> None:
        cell = self._cell
        shared = cell.shared and cell.shared / str(self._number)
        try:
            if cell.shared and shared:
                cell.shared.mkdir(mode=0o700, exist_ok=True)
                shared.mkdir()
        except OSError as error:
            cell.give_up(
                f"{cell.name} cannot write into --shared {cell.shared and cell.shared.parent}: {error.strerror}"
            )
            shared = None
        for node, peer in cell.peers.items():
            peer.listen(partial(self._note, node))
        others = [*cell.peers.values()]
        start = {
            "kind": "start",
            "port": self._resources.enter_context(reserve_ports()),
            "addresses": [others[0].own_address if others else LOOPBACK, *(peer.address for peer in others)],
            "shared": shared and str(shared),
            "ended": cell.ended,
            "suffix": f".{self._number}" if self._number > 1 else "",
        }
        self._order(start)

    def _order(self, order: Message, content: bytes = b"", nodes: Iterable[int] | None = None) -> None:
        for node in (*self._cell.peers, 0) if nodes is None else nodes:
            (self._cell.peers[node].send if node else self._here.obey)(order, content)

    def _note(self, node: int, event: Message, content: bytes) -> None:
        if event["kind"] == "share":
            self._order(event, content, {0, *self._cell.peers} - {node})
        elif event["kind"] == "problem":
            self._cell.give_up(event["reason"])
        else:
            self._events.append((node, event))

    def _ask(self, order: Message, answer: str, seconds: float) -> dict[int, Message]:
        """The answers of the nodes that give one in time. The group has stopped, so other events no longer count."""
        self._order(order)
        deadline = time.monotonic() + (min(seconds, _STACKS_SECONDS) if self._cell.given_up else seconds)
        while True:
            answers = {node: event for node, event in self._events if event["kind"] == answer}
            awaited = [node for node, peer in self._cell.peers.items() if peer.open and node not in answers]
            if not awaited or time.monotonic() > deadline:
                return answers
            self._cell.loop.turn(deadline - time.monotonic())

    def _stacks(self, ranks: list[_Rank]) -> dict[str, str]:
        if not (alive := [rank.number for rank in ranks if rank.code is None]):
            return {}
        answers = self._ask({"kind": "stacks", "ranks": alive}, "stacks", _STACKS_SECONDS)
        return {rank: stack for node in sorted(answers) for rank, stack in answers[node]["stacks"].items()}

    def _handle(self, event: Message) -> None:
        if event["kind"] == "message":
            self._receive(self._ranks[event["rank"]], event["message"])
        elif event["extra"]:
            self._extra_rank_exited(event["rank"], event["code"])
        else:
            self._exited(self._ranks[event["rank"]], event["code"], event["last_line"])

    def _receive(self, rank: _Rank, message: Message) -> None:
        def own(report: Message) -> RankReport:
            return cast(RankReport, {"rank": rank.number, **report})

        match message["kind"]:
            case "broken":
                self._cell.crash(f"{self._cell.who(rank.number)} {message['reason']}")
                self._stop_within(SHORT_GRACE)
            case "module-skipped" if message["name"] not in self._cell.ended:
                skipped = [report_for(other.number, "skipped", message["reason"]) for other in self._ranks]
                skipped[0]["notes"] = message["notes"]
                self._cell.end_check(message["name"], skipped)
            case "collected":
                self._cell.marks = message["marks"]
                self._collected(rank, message["names"], message["deselected"])
            case "started":
                rank.phases.setdefault("start", time.monotonic() - self._began)
                self._check = self._check or OpenCheck(self._cell, message["name"])
            case "phases":
                rank.phases |= message["seconds"]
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
                self._start_extra_ranks(rank, message["devices"], message["folder"])
            case "finished":
                rank.expected = message["code"]
                self._teardown_errors += [own(message["report"])] if message["report"] else []
                # Paths mean something only on the node that has them.
                self._cell.origins |= message["origins"] if rank.number in self._cell.logs else {}
                self._cell.packages.update(message["packages"])
                self._cell.hidden |= message["hidden"]
                self._cell.alone.append(message["alone"])

    def _collected(self, rank: _Rank, names: list[str], deselected: int) -> None:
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
        self._released = time.monotonic()
        for rank in self._ranks:
            rank.waiting = False
            self._send(rank, {"go": not self._stopping})

    def _send(self, rank: _Rank, message: Message) -> None:
        self._order({"kind": "send", "rank": rank.number, "message": message}, nodes=[self._cell.node_of(rank.number)])

    def _end_check(self) -> None:
        if self._check:
            self._check.end()
            self._failed |= self._check.failed
            self._check, self._last = None, self._check

    def _start_extra_ranks(self, requester: _Rank, devices: int, folder: str) -> None:
        port = self._resources.enter_context(reserve_ports())
        self._requester, self._extra_codes = requester, [None] * devices
        self._order({"kind": "extra-ranks", "devices": devices, "folder": folder, "port": port})

    def _extra_rank_exited(self, number: int, code: int) -> None:
        self._extra_codes[number] = code
        if code:
            self._order({"kind": "end-extra-ranks"})
        if self._requester and None not in self._extra_codes:
            self._send(self._requester, {"codes": self._extra_codes})

    def _exited(self, rank: _Rank, code: int, last_line: str) -> None:
        rank.code, who = code, self._cell.who(rank.number)
        if self._cell.run["command"]:
            if code < 0:
                self._cell.crash(f"{who} {describe_exit(code)}")
                self._stop_within(SHORT_GRACE)
            elif code:
                self._stop_at = min(self._stop_at, time.monotonic() + _COMMAND_GRACE)
            return
        if self._exited_cleanly(rank, code):
            return
        if self._check:
            where = f"during {self._check.name}"
        elif code != rank.expected and rank.expected is not None:
            where = "while its interpreter shut down"
        else:
            where = "after its checks" if self._cell.ended else "before any check"
        reason = f"{who} {describe_exit(code)} {where}" + (f": {last_line}" if last_line else "")
        self._cell.crash(reason)
        if self._check:
            self._check.died(rank.number, reason)
        self._stop_within(SHORT_GRACE)

    def _exited_cleanly(self, rank: _Rank, code: int) -> bool:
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
        timed_out = bool(alive) and not cell.given_up and time.monotonic() >= cell.deadline
        stuck = [rank for rank in self._ranks if check and rank.number not in check.reports]
        stacks = self._stacks(self._ranks if timed_out else stuck)
        if check:
            cause = cell.reason if cell.given_up else "time ran out" if timed_out else "another rank had left the check"
            check.stop(cause, stacks)
        elif alive and self._last and self._last.run_can_pass:
            cell.crash(f"{cell.who(alive[0].number)} had not ended {LONG_GRACE:g} s after {self._last.name}")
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
