"""Hands a run's cells to an executor, and turns what comes back into events."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass

from trainmatrix.base.processes import Interruption
from trainmatrix.base.secrets import Masker
from trainmatrix.execution.attempts import OpenAttempt
from trainmatrix.execution.executor import (
    Assignment,
    Building,
    Executor,
    Lost,
    Message,
    Notice,
    Prepared,
    Started,
    Unavailable,
    WorkerMessage,
)
from trainmatrix.execution.resume import require_same_stack
from trainmatrix.execution.timing import Timing, speeds_of
from trainmatrix.planning.plan import Plan, PlannedCell
from trainmatrix.planning.selection import idle_mark
from trainmatrix.results import events
from trainmatrix.results.record import WENT_WRONG, Attempt, CellResult, SuiteStack
from trainmatrix.results.replay import CellHistory, History
from trainmatrix.results.store import RunFolder
from trainmatrix_kit.wire import protocol

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Concluded:
    """What a cell's attempts add up to, as the record will have it."""

    result: CellResult


@dataclass(frozen=True)
class Activity:
    """What a running cell is doing. The fields are those of `protocol.Output`."""

    cell: str
    line: str
    check: str | None
    program: str


@dataclass(frozen=True)
class Queued:
    """The cells that are about to run, and how many seconds cells took in earlier runs."""

    cells: Sequence[PlannedCell]
    durations: Mapping[str, float]
    # Whether launches that only time the cells will follow them.
    timed: bool


# The updates that the journal does not store.
Transient = Building | Notice | Activity | Queued | Concluded
Update = events.Event | Transient


class Dispatcher:
    def __init__(
        self,
        *,
        plan: Plan,
        history: History,
        retries: int,
        timing: Timing,
        executor: Executor,
        folder: RunFolder,
        masker: Masker,
        emit: Callable[[Update], None],
    ) -> None:
        """`history` is what the run did before it was resumed. Nothing of a cell stays in memory once it ends."""
        self._plan, self._retries, self._executor = plan, retries, executor
        self._folder, self._masker, self._emit = folder, masker, emit
        self._todo = [planned for planned in plan.cells if planned.runs and planned.id not in history.finished]
        self._cells = {name: cell for name, cell in history.cells.items() if name not in history.finished}
        self._overrides: dict[str, Mapping[str, str]] = {}
        self._seen: dict[str, set[str]] = defaultdict(set)
        self._idle_marks: dict[tuple[str, ...], str | None] = {}
        self._stacks = dict(history.header.stack.suites)
        begun = {cell.build for cell in history.start.cells if (past := history.cells.get(cell.id)) and past.begun}
        self._earlier = {name: stack for name, stack in self._stacks.items() if name in begun and stack.environment}
        self._tickets = itertools.count(1)
        self._assignments: dict[int, Assignment] = {}
        self._open: dict[int, OpenAttempt] = {}
        self._timing = timing
        for name in history.finished if timing.launches else ():
            self._timing.note(history.cells[name].result(events.Planned(id=name)))
        # What has come back about a launch that only times its cell.
        self._timed: dict[int, list[Started | WorkerMessage | Lost]] = {}

    def run(self, durations: Mapping[str, float], interruption: Interruption) -> bool:
        """Returns whether every cell finished."""
        self._emit(Queued(self._todo, durations, timed=bool(self._timing.launches)))
        for planned in self._todo:
            # A cell that has never run may be the longest, so its time limit serves as its expected duration.
            self._submit(planned, durations.get(planned.id, planned.timeout))
        if not self._finish(interruption):
            return False
        for planned, number in self._timing.upcoming():
            self._emit(Notice(f"timing {planned.id}: launch {number} of {self._timing.launches}", routine=True))
            # In a new worker, since the forks of one share too much to be samples of their own.
            self._timed[self._submit(planned, 0.0, alone=True)] = []
            if not self._finish(interruption):
                return False
        return True

    def run_more(self, cells: Sequence[PlannedCell], interruption: Interruption) -> bool:
        """Run cells that were added to the plan. Returns whether all finished."""
        for planned in cells:
            self._submit(planned, planned.timeout)
        return self._finish(interruption)

    def _finish(self, interruption: Interruption) -> bool:
        while self._assignments and not interruption.requested:
            # A signal also kills workers, so messages that arrive after one must not count against their cells.
            if (message := self._executor.poll(_POLL_SECONDS)) and not interruption.requested:
                self._handle(message)
        return not self._assignments

    def _submit(self, planned: PlannedCell, seconds: float, *, alone: bool = False) -> int:
        assignment = Assignment(ticket=next(self._tickets), planned=planned, expected_seconds=seconds, alone=alone)
        self._assignments[assignment.ticket] = assignment
        self._executor.submit(assignment)
        return assignment.ticket

    def _handle(self, message: Message) -> None:
        match message:
            case Building():
                self._emit(Building(message.build, self._masker.value(message.line)))
            case Notice():
                self._emit(Notice(self._masker.value(message.text), message.routine))
            case Prepared():
                self._prepared(message)
            case Unavailable():
                self._assignments = {key: one for key, one in self._assignments.items() if one.build != message.build}
                self._open = {ticket: attempt for ticket, attempt in self._open.items() if ticket in self._assignments}
                reason = self._masker.value(message.reason)
                self._emit(events.SuiteFailed(suite=message.build, reason=reason, skipped=message.skipped))
            case Started() | WorkerMessage() | Lost() if message.ticket in self._timed:
                self._of_timed_launch(message)
            case Started() if message.ticket in self._assignments:
                self._begin(message.ticket, message)
            case WorkerMessage() if message.ticket in self._open:
                self._worker_message(message.message)
            case Lost() if message.ticket in self._assignments:
                attempt = self._open.get(message.ticket) or self._begin(message.ticket, None)
                self._end(message.ticket, attempt.lose(message))

    def _of_timed_launch(self, message: Started | WorkerMessage | Lost) -> None:
        """If it ends well, only its speed is kept. If it goes wrong, it becomes the cell's last attempt."""
        self._timed[message.ticket].append(message)
        if isinstance(message, Started) or (isinstance(message, WorkerMessage) and message.message["kind"] != "done"):
            return
        planned, messages = self._assignments[message.ticket].planned, self._timed.pop(message.ticket)
        sent = [one for one in messages if isinstance(one, WorkerMessage)]
        if isinstance(message, Lost) or any(one.is_bad_news for one in sent):
            self._cells[planned.id] = CellHistory()
            self._cells[planned.id].ended = self._timing.stop(planned.id)
            for one in messages:
                self._handle(one)
            return
        del self._assignments[message.ticket]
        speeds = speeds_of([one.message for one in sent], planned.ranks)
        self._emit(events.Timed(cell=planned.id, speed={self._masker.text(name): one for name, one in speeds.items()}))

    def _prepared(self, message: Prepared) -> None:
        before = self._stacks[message.build]
        stack = complete_stack(message.stack, before.sources)
        # A suite that has finished starts no worker again, but another may share its environment.
        for name, earlier in self._earlier.items():
            if name == message.build or earlier.environment == stack.environment:
                require_same_stack(name, earlier, stack)
        self._overrides[message.build] = message.overrides.packages
        if stack != before:
            self._stacks[message.build] = stack
            displaced, notes = self._masker.value([message.overrides.displaced, message.overrides.notes])
            self._emit(events.SuiteReady(suite=message.build, stack=stack, displaced=displaced, notes=notes))

    def _record(self, event: events.CellEvent) -> None:
        self._emit(event)
        self._cells[event.cell].add(event)

    def _begin(self, ticket: int, started: Started | None) -> OpenAttempt:
        assignment = self._assignments[ticket]
        number = self._cells.setdefault(assignment.planned.id, CellHistory()).ended + 1
        suite = self._plan.builds[assignment.build].suite
        self._open[ticket] = OpenAttempt(assignment.planned, number, started, self._folder, self._masker, suite)
        self._record(events.CellStarted(cell=assignment.planned.id))
        return self._open[ticket]

    def _worker_message(self, message: protocol.AboutCell) -> None:
        assignment, attempt = self._assignments[message["ticket"]], self._open[message["ticket"]]
        packages = self._stacks[assignment.build].packages
        if message["kind"] == "check":
            part, stage = message.get("part", ""), message.get("stage", "ended")
            self._record(attempt.add_check(message["name"], message["reports"], packages, part, stage))
        elif message["kind"] == "file":
            attempt.add_file(message)
        elif message["kind"] == "output":
            line, check, program = (self._masker.value(message[key]) for key in ("line", "check", "program"))
            self._emit(Activity(assignment.planned.id, line, check, program))
        elif message["kind"] == "done":
            suite = assignment.planned.cell.suite
            if message["status"] in ("finished", "deselected") and (why := self._idle_mark(suite, message)):
                message = {**message, "status": "crashed", "reason": why}
            ended, late = attempt.finish(message, packages)
            for event in late:
                self._record(event)
            overrides = self._overrides.get(assignment.build, {})
            imported = {overrides[name]: was for name, was in message.get("imported", {}).items() if name in overrides}
            self._end(assignment.ticket, ended, self._masker.value(imported), attempt.packages)

    def _idle_mark(self, suite: str, done: protocol.Done) -> str | None:
        for mark in done.get("marks", []):
            if (key := (suite, repr(mark["patterns"]))) not in self._idle_marks:
                builds = [build for build in self._plan.builds.values() if build.suite.name == suite]
                counts = [count for build in builds for count in build.suite.matrix.across_nodes]
                cells = [cell for build in builds for cell in build.cells((1, *counts))]
                self._idle_marks[key] = idle_mark(mark["patterns"], cells)
            if why := self._idle_marks[key]:
                return f"the cells mark of {mark['test']} would drop it unseen. {why}"
        return None

    def _end(
        self, ticket: int, attempt: Attempt, imported: dict[str, bool] | None = None, packages: Set[str] = frozenset()
    ) -> None:
        assignment = self._assignments.pop(ticket)
        del self._open[ticket]
        name = assignment.planned.id
        final = attempt.outcome not in WENT_WRONG or self._cells[name].ended >= self._retries or assignment.alone
        new = sorted(packages - self._seen[assignment.build])
        self._seen[assignment.build] |= packages
        self._record(
            events.AttemptEnded(cell=name, attempt=attempt, final=final, imported=imported or {}, packages=new)
        )
        if final:
            result = self._cells.pop(name).result(events.Planned(id=name))
            if not assignment.alone:
                self._timing.note(result)
            self._emit(Concluded(result))
        else:
            self._submit(assignment.planned, assignment.expected_seconds)


def complete_stack(stack: SuiteStack, sources: str) -> SuiteStack:
    """Adds the versions of CUDA and NCCL, from the packages through which frameworks bring their own."""
    cuda = stack.cuda or _version(stack.packages, "nvidia-cuda-runtime")
    nccl = stack.nccl or _version(stack.packages, "nvidia-nccl")
    return stack.model_copy(update={"cuda": cuda, "nccl": nccl, "sources": sources})


def _version(packages: Mapping[str, str], prefix: str) -> str | None:
    return next((version for name, version in packages.items() if name.startswith(prefix)), None)
