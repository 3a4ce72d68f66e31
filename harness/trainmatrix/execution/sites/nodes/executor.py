"""The executor for several nodes. It sends each cell to those that it was granted, and goes on if one is lost."""

import contextlib
import pickle
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from trainmatrix.base.errors import BuildError, MachineryError
from trainmatrix.config.settings import Settings
from trainmatrix.config.stacks import absolute_paths
from trainmatrix.config.suites import Suite
from trainmatrix.execution.executor import (
    Assignment,
    Lost,
    Message,
    Notice,
    Prepared,
    Started,
    Unavailable,
    WorkerMessage,
)
from trainmatrix.execution.sites import Site
from trainmatrix.execution.sites.nodes.archives import Packer, landmarks
from trainmatrix.execution.sites.nodes.backlog import Backlog
from trainmatrix.execution.sites.nodes.cluster import Cluster, Node, Reservation
from trainmatrix.execution.sites.nodes.messages import AskFiles, Close, NodeMessage, Open, SuiteArchive
from trainmatrix.execution.sites.nodes.spanning import SpanningCell
from trainmatrix.planning.plan import Plan, runs_on

# If this many nodes were lost while they ran one cell, that cell may be the cause, and is not run again.
_MOST_LOSSES = 2
_NOTICE_SECONDS = 20.0


@dataclass
class _Placed:
    """A cell on one node."""

    assignment: Assignment
    reservation: Reservation
    nodes: Sequence[Node]
    started: Started | None = None
    failing: bool = False


def site_of(cluster: Cluster, settings: Settings, suites: Sequence[Suite]) -> Site:
    return Site(
        plan=cluster.plan(settings, suites),
        hardware=cluster.describe(),
        open_executor=partial(open_cluster_executor, cluster),
        nodes={node.name: node.dependable for node in cluster.nodes},
        lost=cluster.lost,
    )


@contextlib.contextmanager
def open_cluster_executor(cluster: Cluster, settings: Settings, plan: Plan, run: str) -> Iterator["ClusterExecutor"]:
    settings = settings.absolute()
    settings = settings.replace(runtime=cluster.runtime(settings, run))
    stacks = {name: replace(one.stack, **absolute_paths(one.stack, Path.cwd())) for name, one in plan.builds.items()}
    plan = replace(plan, builds={name: replace(one, stack=stacks[name]) for name, one in plan.builds.items()})
    try:
        yield ClusterExecutor(cluster, settings, plan, run)
    finally:
        cluster.manager.close()


class ClusterExecutor:
    def __init__(self, cluster: Cluster, settings: Settings, plan: Plan, run: str) -> None:
        self.runtime, self.machines = settings.runtime, [node.machine for node in cluster.nodes]
        self._cluster, self._manager, self._settings, self._plan, self._run = (
            cluster,
            cluster.manager,
            settings,
            plan,
            run,
        )
        self._packer = Packer(settings)
        self._backlog = Backlog()
        # The nodes that are alive, and the builds that are open on each.
        self._nodes: dict[Node, set[str]] = {node: set() for node in cluster.nodes}
        asked = cluster.ask(AskFiles(landmarks(plan.builds.values()))) if self._manager.shares_files else {}
        self._seeing_files = {node for node, sees in asked.items() if sees}
        # None for a build that no node needs to be sent.
        self._archives: dict[str, SuiteArchive | None] = {}
        self._unsendable: set[str] = set()
        self._placed: dict[int, _Placed | SpanningCell] = {}
        self._free: list[Reservation] = []
        # Each message with the time from which it may be handed on.
        self._outbox: deque[tuple[float, Message]] = deque()
        self._losses: Counter[int] = Counter()
        self._moves: dict[int, str] = {}
        self._packages: dict[str, Mapping[str, str]] = {}
        self._differences: dict[tuple[Node, str], str | None] = {}
        # The nodes on whose platform a build cannot be installed at all.
        self._unfit: set[tuple[Node, str]] = set()
        self._idle_since: float | None = time.monotonic()

    def submit(self, assignment: Assignment) -> None:
        planned, build, nodes = assignment.planned, self._plan.builds[assignment.build], self._cluster.nodes
        if assignment.build not in self._archives:
            self._archives[assignment.build] = None
            try:
                if not self._seeing_files.issuperset(node for node in nodes if not node.connection.broken):
                    self._archives[assignment.build] = self._packer.pack(build)
            except BuildError as error:
                self._unsendable.add(assignment.build)
                self._post(Unavailable(assignment.build, str(error)))
        if planned.on and assignment.build not in self._unsendable:
            self._backlog.add(assignment, [node for node in nodes if node.name in planned.on])
        elif assignment.build not in self._unsendable:
            self._backlog.add(
                assignment, [one for one in nodes if runs_on(one.dependable, planned, build, self._settings)]
            )

    def poll(self, seconds: float) -> Message | None:
        if not self._outbox:
            self._place()
        if not self._is_due():
            self._listen(seconds)
        return self._outbox.popleft()[1] if self._is_due() else None

    def _is_due(self) -> bool:
        return bool(self._outbox) and self._outbox[0][0] <= time.monotonic()

    def _post(self, message: Message) -> None:
        is_bad = isinstance(message, Lost) or (isinstance(message, WorkerMessage) and message.is_bad_news)
        self._outbox.append((time.monotonic() + is_bad * self._manager.settling_seconds, message))

    def _place(self) -> None:
        site = f"{self._manager.name} {self._manager.whole}"
        if not self._nodes:
            raise MachineryError(f"Every node of the {site} was lost. `trainmatrix run --resume` finishes the run.")
        for assignment, reasons in self._backlog.stranded():
            reasons = [*reasons, *(f"node {name} did not answer" for name in self._cluster.absent)]
            lack = "too few nodes are" if assignment.planned.cell.nodes > 1 else "no node is"
            reason = f"{lack} left to run it: {'; '.join(reasons[:3])}"
            self._post(Lost(ticket=assignment.ticket, status="crashed", reason=reason))
        while self._free:
            reservation = self._free.pop()
            warm = self._nodes.get(next(iter(reservation.gpus)), ())
            if self._has_room() and (taken := self._backlog.take(reservation, warm)):
                self._send(taken, reservation)
            else:
                reservation.give_up()
        self._manager.want(self._backlog.demands() if self._has_room() else {})
        busy = {placed.assignment.build for placed in self._placed.values()}
        for node, builds in self._nodes.items():
            for build in [build for build in builds - busy if not self._backlog.has(build)]:
                builds.remove(build)
                node.connection.send(Close(build))
        if self._placed:
            self._idle_since = time.monotonic()
        elif self._idle_since and time.monotonic() - self._idle_since > _NOTICE_SECONDS:
            self._idle_since = None
            self._post(Notice(f"waiting for devices that other jobs of the {site} hold"))

    def _has_room(self) -> bool:
        return not self._settings.jobs or len(self._placed) < self._settings.jobs

    def _send(self, assignment: Assignment, reservation: Reservation) -> None:
        build = assignment.build
        for node in reservation.gpus:
            if build not in self._nodes[node]:
                self._nodes[node].add(build)
                plan = Plan(hardware=node.hardware, builds={build: self._plan.builds[build]}, cells=())
                archive = None if node in self._seeing_files else self._archives[build]
                node.connection.send(
                    Open(build=build, run=self._run, settings=self._settings, plan=plan, archive=archive)
                )
        if len(reservation.gpus) > 1:
            self._placed[assignment.ticket] = SpanningCell(assignment, reservation, self._settings.shared)
            return
        ((node, gpus),) = reservation.gpus.items()
        node.connection.send(replace(assignment, gpus=gpus))
        self._placed[assignment.ticket] = _Placed(assignment, reservation, [node])

    def _listen(self, seconds: float) -> None:
        self._free += self._manager.listen(seconds)
        for node in list(self._nodes):
            while node.connection.inbox:
                report: NodeMessage = pickle.loads(node.connection.inbox.popleft())
                if not self._backlog.is_barred(node, report.build):
                    self._receive(node, report.message)
            if why := node.connection.broken:
                del self._nodes[node]
                self._cluster.lost[node.name] = why
                self._post(Notice(f"node {node.name} is gone: {why}"))
                for build in self._plan.builds:
                    self._move_cells(node, build, f"node {node.name} was lost")

    def _receive(self, node: Node, message: Message) -> None:
        match message:
            case Unavailable():
                self._unavailable(node, message)
            case Prepared():
                self._prepared(node, message)
            case Started() | Lost() | WorkerMessage():
                placed = self._placed[message.ticket]
                if isinstance(placed, _Placed):
                    self._of_whole_cell(placed, message)
                elif not isinstance(message, Started):
                    for passed_on in placed.receive(node, message):
                        self._announce(placed, passed_on) if isinstance(passed_on, Started) else self._post(passed_on)
                    self._conclude(placed)
            case _:
                self._post(message)

    def _of_whole_cell(self, placed: _Placed, message: Started | Lost | WorkerMessage) -> None:
        if isinstance(message, Started):
            placed.started = message
            return self._announce(placed, message)
        if isinstance(message, Lost) or message.message["kind"] == "done":
            self._free.append(self._placed.pop(message.ticket).reservation)
        else:
            placed.failing |= message.is_failure
        self._post(message)

    def _conclude(self, cell: SpanningCell) -> None:
        if cell.ended:
            self._free.append(self._placed.pop(cell.assignment.ticket).reservation)
            self._post(result) if (result := cell.result()) else self.submit(cell.assignment)

    def _announce(self, placed: _Placed | SpanningCell, started: Started) -> None:
        differences = (self._differences.get((node, placed.assignment.build)) for node in placed.nodes)
        notes = (self._moves.get(started.ticket), *differences, started.note)
        self._post(replace(started, node=placed.nodes[0].name, note="; ".join(filter(None, notes)) or None))

    def _prepared(self, node: Node, prepared: Prepared) -> None:
        """The record keeps the first node's packages for a build. Cells on a node with other ones get a note."""
        build, own = prepared.build, {**prepared.stack.packages, "Python": prepared.stack.python}
        if build not in self._packages:
            self._packages[build] = own
            self._post(prepared)
        if (node, build) in self._differences:
            return
        first = self._packages[build]
        names = [name for name in sorted({*first, *own}) if first.get(name) != own.get(name)]
        shown = ", ".join(f"{name} {own.get(name, 'absent')}" for name in names)
        note = f"node {node.name} has other packages than the recorded ones: {shown}" if names else None
        self._differences[node, build] = note
        if note:
            self._post(Notice(f"{build}: {note}"))
            for placed in self._on(node, build):
                if isinstance(placed, _Placed) and placed.started:
                    self._announce(placed, placed.started)

    def _unavailable(self, node: Node, failure: Unavailable) -> None:
        why = f"on node {node.name}: {failure.reason}"
        if failure.skipped:
            self._unfit.add((node, failure.build))
        self._nodes[node].discard(failure.build)
        node.connection.send(Close(failure.build))
        self._move_cells(node, failure.build, f"node {node.name} cannot run {failure.build}: {failure.reason}")
        if all(self._backlog.is_barred(other, failure.build) for other in self._nodes):
            self._backlog.drop(failure.build)
            # A build that failed on another node, or a node that was lost, must not pass for a skip.
            skipped = all((other, failure.build) in self._unfit for other in self._cluster.nodes)
            self._post(replace(failure, reason=why, skipped=skipped))
        else:
            self._post(Notice(f"{failure.build} goes on without one node; {why}"))

    def _on(self, node: Node, build: str) -> list[_Placed | SpanningCell]:
        return [one for one in self._placed.values() if node in one.nodes and one.assignment.build == build]

    def _move_cells(self, node: Node, build: str, why: str) -> None:
        self._backlog.bar(node, build, why)
        for placed in self._on(node, build):
            if isinstance(placed, SpanningCell):
                placed.lose(node, why)
                self._conclude(placed)
                continue
            ticket = placed.assignment.ticket
            self._free.append(self._placed.pop(ticket).reservation)
            if placed.started:
                self._losses[ticket] += 1
                self._moves[ticket] = f"ran again elsewhere, as {why}"
            # Running the cell again would lose a failure that has been seen.
            if placed.failing or self._losses[ticket] >= _MOST_LOSSES:
                again = "" if placed.failing else ", as was another before it"
                self._post(Lost(ticket=ticket, status="crashed", reason=f"while it ran, {why}{again}"))
            else:
                self.submit(placed.assignment)
