"""The executor for a Ray cluster. It sends each cell to a node, and to another one if that node is lost."""

import contextlib
import pickle
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import ray

from trainmatrix.base.errors import BuildError, MachineryError
from trainmatrix.config.settings import Settings
from trainmatrix.config.stacks import absolute_paths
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
from trainmatrix.execution.sites.ray.archives import Packer
from trainmatrix.execution.sites.ray.cluster import Cluster, Node
from trainmatrix.execution.sites.ray.connection import close_all, listen
from trainmatrix.execution.sites.ray.messages import Close, NodeMessage, Open, SuiteArchive
from trainmatrix.execution.sites.ray.reservations import Backlog, Reservation, Reservations
from trainmatrix.planning.plan import Plan, runs_on

# If this many nodes were lost while they ran one cell, that cell may be the cause, and is not run again.
_MOST_LOSSES = 2
_NOTICE_SECONDS = 20.0


@dataclass
class _Placed:
    assignment: Assignment
    reservation: Reservation
    started: Started | None = None
    failing: bool = False


@contextlib.contextmanager
def open_cluster_executor(cluster: Cluster, settings: Settings, plan: Plan, run: str) -> Iterator["ClusterExecutor"]:
    settings = settings.absolute()
    settings = settings.replace(runtime=cluster.runtime(settings, run))
    stacks = {name: replace(one.stack, **absolute_paths(one.stack, Path.cwd())) for name, one in plan.builds.items()}
    plan = replace(plan, builds={name: replace(one, stack=stacks[name]) for name, one in plan.builds.items()})
    try:
        yield ClusterExecutor(cluster, settings, plan, run)
    finally:
        close_all([node.connection for node in cluster.nodes])


class ClusterExecutor:
    def __init__(self, cluster: Cluster, settings: Settings, plan: Plan, run: str) -> None:
        self.runtime, self.machines = settings.runtime, [node.machine for node in cluster.nodes]
        self._settings, self._plan, self._run = settings, plan, run
        self._packer = Packer(settings)
        self._reservations = Reservations(plan.hardware.accelerator)
        self._backlog = Backlog()
        # The nodes that are alive, and the builds that are open on each.
        self._nodes: dict[Node, set[str]] = {node: set() for node in cluster.nodes}
        self._all_nodes = cluster.nodes
        self._archives: dict[str, SuiteArchive | None] = {}
        self._placed: dict[int, _Placed] = {}
        self._free: list[Reservation] = []
        self._outbox: deque[Message] = deque()
        self._losses: Counter[int] = Counter()
        self._moves: dict[int, str] = {}
        self._packages: dict[str, Mapping[str, str]] = {}
        self._differences: dict[tuple[Node, str], str | None] = {}
        # The nodes on whose platform a build cannot be installed at all.
        self._unfit: set[tuple[Node, str]] = set()
        self._idle_since: float | None = time.monotonic()

    def submit(self, assignment: Assignment) -> None:
        planned, build = assignment.planned, self._plan.builds[assignment.build]
        if assignment.build not in self._archives:
            try:
                self._archives[assignment.build] = self._packer.pack(build)
            except BuildError as error:
                self._archives[assignment.build] = None
                self._outbox.append(Unavailable(assignment.build, str(error)))
        if self._archives[assignment.build]:
            able = [node for node in self._all_nodes if runs_on(node.dependable, planned, build, self._settings)]
            self._backlog.add(assignment, able)

    def poll(self, seconds: float) -> Message | None:
        try:
            if not self._outbox:
                self._place()
            if not self._outbox:
                self._listen(seconds)
        except (ray.exceptions.RayError, ConnectionError) as error:
            raise MachineryError(f"The Ray cluster was lost: {error}") from error
        return self._outbox.popleft() if self._outbox else None

    def _place(self) -> None:
        if not self._nodes:
            raise MachineryError("Every node of the Ray cluster was lost. `trainmatrix run --resume` finishes the run.")
        for assignment, why in self._backlog.stranded():
            reason = f"no node is left to run it: {why}"
            self._outbox.append(Lost(ticket=assignment.ticket, status="crashed", reason=reason))
        while self._free:
            reservation = self._free.pop()
            if self._has_room() and (taken := self._backlog.take(reservation, self._nodes.get(reservation.node, ()))):
                self._send(taken, reservation)
            else:
                reservation.give_up()
        self._reservations.want(self._backlog.demands() if self._has_room() else {})
        busy = {placed.assignment.build for placed in self._placed.values()}
        for node, builds in self._nodes.items():
            for build in [build for build in builds - busy if not self._backlog.has(build)]:
                builds.remove(build)
                node.connection.send(Close(build))
        if self._placed:
            self._idle_since = time.monotonic()
        elif self._idle_since and time.monotonic() - self._idle_since > _NOTICE_SECONDS:
            self._idle_since = None
            self._outbox.append(Notice("waiting for devices that other jobs of the Ray cluster hold"))

    def _has_room(self) -> bool:
        return not self._settings.jobs or len(self._placed) < self._settings.jobs

    def _send(self, assignment: Assignment, reservation: Reservation) -> None:
        node, build, archive = reservation.node, assignment.build, self._archives[assignment.build]
        if build not in self._nodes[node]:
            assert archive
            self._nodes[node].add(build)
            plan = Plan(hardware=node.hardware, builds={build: self._plan.builds[build]}, cells=())
            node.connection.send(Open(build=build, run=self._run, settings=self._settings, plan=plan, archive=archive))
        node.connection.send(replace(assignment, gpus=reservation.gpus))
        self._placed[assignment.ticket] = _Placed(assignment, reservation)

    def _listen(self, seconds: float) -> None:
        answers = listen([node.connection for node in self._nodes], seconds, self._reservations.pending)
        self._free += self._reservations.granted(answers)
        for node in list(self._nodes):
            while node.connection.inbox:
                report: NodeMessage = pickle.loads(node.connection.inbox.popleft())
                if not self._backlog.is_barred(node, report.build):
                    self._receive(node, report.message)
            if node.connection.broken:
                del self._nodes[node]
                self._outbox.append(Notice(f"node {node.name} is gone: {node.connection.broken}"))
                for build in self._plan.builds:
                    self._move_cells(node, build, f"node {node.name} was lost")

    def _receive(self, node: Node, message: Message) -> None:
        match message:
            case Unavailable():
                return self._unavailable(node, message)
            case Prepared():
                return self._prepared(node, message)
            case Started():
                self._placed[message.ticket].started = message
                return self._announce(self._placed[message.ticket])
            case Lost():
                self._free.append(self._placed.pop(message.ticket).reservation)
            case WorkerMessage(output) if output["kind"] == "done":
                self._free.append(self._placed.pop(output["ticket"]).reservation)
            case WorkerMessage(output) if message.is_failure:
                self._placed[output["ticket"]].failing = True
        self._outbox.append(message)

    def _announce(self, placed: _Placed) -> None:
        if started := placed.started:
            node = placed.reservation.node
            difference = self._differences.get((node, placed.assignment.build))
            notes = (self._moves.get(started.ticket), difference, started.note)
            self._outbox.append(replace(started, node=node.name, note="; ".join(filter(None, notes)) or None))

    def _prepared(self, node: Node, prepared: Prepared) -> None:
        """The record keeps the first node's packages for a build. Cells on a node with other ones get a note."""
        build, own = prepared.build, prepared.stack.packages
        if build not in self._packages:
            self._packages[build] = own
            self._outbox.append(prepared)
        if (node, build) in self._differences:
            return
        first = self._packages[build]
        names = [name for name in sorted({*first, *own}) if first.get(name) != own.get(name)]
        shown = ", ".join(f"{name} {own.get(name, 'absent')}" for name in names)
        note = f"node {node.name} has other packages than the recorded ones: {shown}" if names else None
        self._differences[node, build] = note
        if note:
            self._outbox.append(Notice(f"{build}: {note}"))
            for placed in self._on(node, build):
                self._announce(placed)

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
            skipped = all((other, failure.build) in self._unfit for other in self._all_nodes)
            self._outbox.append(replace(failure, reason=why, skipped=skipped))
        else:
            self._outbox.append(Notice(f"{failure.build} goes on without one node; {why}"))

    def _on(self, node: Node, build: str) -> list[_Placed]:
        return [one for one in self._placed.values() if one.reservation.node is node and one.assignment.build == build]

    def _move_cells(self, node: Node, build: str, why: str) -> None:
        self._backlog.bar(node, build, why)
        for placed in self._on(node, build):
            ticket = placed.assignment.ticket
            self._free.append(self._placed.pop(ticket).reservation)
            if placed.started:
                self._losses[ticket] += 1
                self._moves[ticket] = f"ran again elsewhere, as {why}"
            # Running the cell again would lose a failure that has been seen.
            if placed.failing or self._losses[ticket] >= _MOST_LOSSES:
                again = "" if placed.failing else ", as was another before it"
                self._outbox.append(Lost(ticket=ticket, status="crashed", reason=f"while it ran, {why}{again}"))
            else:
                self.submit(placed.assignment)
