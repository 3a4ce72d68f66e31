"""One sitting of a run: hands cells to an executor, and turns what comes back into events."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping

from trainmatrix.execution import events
from trainmatrix.execution.attempts import OpenAttempt
from trainmatrix.execution.executor import (
    Building,
    Executor,
    Heard,
    Job,
    Lost,
    Message,
    Notice,
    Prepared,
    Started,
    Unavailable,
)
from trainmatrix.execution.folders import RunFolder
from trainmatrix.execution.provenance import complete_stack
from trainmatrix.execution.replay import History
from trainmatrix.execution.resume import require_same_stack
from trainmatrix.execution.signals import Interruption
from trainmatrix.plan import Plan, PlannedCell
from trainmatrix.record import WENT_WRONG, Attempt
from trainmatrix.secrets import Masker

News = events.Event | Building | Notice
_POLL_SECONDS = 0.1


class Session:
    def __init__(
        self,
        *,
        plan: Plan,
        history: History,
        retries: int,
        executor: Executor,
        folder: RunFolder,
        masker: Masker,
        emit: Callable[[News], None],
    ) -> None:
        """`history` is what earlier sittings did. Of this one's finished cells, nothing is kept in memory."""
        self._plan, self._retries, self._executor = plan, retries, executor
        self._folder, self._masker, self._emit = folder, masker, emit
        self._todo = [planned for planned in plan.cells if planned.runs and planned.id not in history.finished]
        self._attempts = Counter({cell: len(attempts) for cell, attempts in history.attempts.items()})
        self._stacks = dict(history.header.stack.suites)
        begun = {cell.partition("/")[0] for cell in history.attempts}
        self._earlier = {suite: stack for suite, stack in self._stacks.items() if suite in begun and stack.environment}
        self._tickets = itertools.count(1)
        self._jobs: dict[int, Job] = {}
        self._open: dict[int, OpenAttempt] = {}

    def run(self, durations: Mapping[str, float], interruption: Interruption) -> bool:
        """Returns whether every cell was seen to its end."""
        for planned in self._todo:
            # One that has never run may be the longest, so it does not wait until last.
            self._submit(planned, durations.get(planned.id, planned.timeout))
        while self._jobs and not interruption.requested:
            # What a signal does to the workers says nothing about their cells.
            if (message := self._executor.poll(_POLL_SECONDS)) and not interruption.requested:
                self._handle(message)
        return not self._jobs

    def _submit(self, planned: PlannedCell, seconds: float) -> None:
        job = Job(ticket=next(self._tickets), planned=planned, expected_seconds=seconds)
        self._jobs[job.ticket] = job
        self._executor.submit(job)

    def _handle(self, message: Message) -> None:
        match message:
            case Building():
                self._emit(Building(message.suite, self._masker.value(message.line)))
            case Notice():
                self._emit(Notice(self._masker.value(message.text)))
            case Prepared():
                self._prepared(message)
            case Unavailable():
                self._jobs = {ticket: job for ticket, job in self._jobs.items() if job.suite != message.suite}
                self._open = {ticket: attempt for ticket, attempt in self._open.items() if ticket in self._jobs}
                self._emit(events.SuiteFailed(suite=message.suite, reason=self._masker.value(message.reason)))
            case Started() if message.ticket in self._jobs:
                self._begin(message.ticket, message)
            case Heard() if message.message["ticket"] in self._open:
                self._heard(message)
            case Lost() if message.ticket in self._jobs:
                attempt = self._open.get(message.ticket) or self._begin(message.ticket, None)
                self._end(message.ticket, attempt.lose(message))

    def _prepared(self, message: Prepared) -> None:
        before = self._stacks[message.suite]
        stack = complete_stack(message.stack, before.sources)
        # A suite that has finished starts no worker again, but another may share its environment.
        for suite, earlier in self._earlier.items():
            if suite == message.suite or earlier.environment == stack.environment:
                require_same_stack(suite, earlier, stack)
        if stack != before:
            self._stacks[message.suite] = stack
            self._emit(events.SuiteReady(suite=message.suite, stack=stack))

    def _begin(self, ticket: int, started: Started | None) -> OpenAttempt:
        job = self._jobs[ticket]
        number, command = self._attempts[job.planned.id] + 1, bool(self._plan.suites[job.suite].command)
        self._open[ticket] = OpenAttempt(job.planned, number, started, self._folder, self._masker, command)
        self._emit(events.CellStarted(cell=job.planned.id))
        return self._open[ticket]

    def _heard(self, heard: Heard) -> None:
        said = heard.message
        job, attempt = self._jobs[said["ticket"]], self._open[said["ticket"]]
        packages = self._stacks[job.suite].packages
        if said["kind"] == "check":
            check = attempt.add_check(said["name"], said["reports"], packages)
            self._emit(events.CheckEnded(cell=job.planned.id, check=check))
        elif said["kind"] == "file":
            attempt.add_file(said)
        else:
            ended, late = attempt.finish(said, packages)
            for check in late:
                self._emit(events.CheckEnded(cell=job.planned.id, check=check))
            self._end(job.ticket, ended)

    def _end(self, ticket: int, attempt: Attempt) -> None:
        job = self._jobs.pop(ticket)
        del self._open[ticket]
        self._attempts[job.planned.id] += 1
        final = attempt.outcome not in WENT_WRONG or self._attempts[job.planned.id] > self._retries
        self._emit(events.AttemptEnded(cell=job.planned.id, attempt=attempt, final=final))
        if not final:
            self._submit(job.planned, job.expected_seconds)
