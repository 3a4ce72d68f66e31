"""From a run's events to its record, in which every planned cell has exactly one outcome."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from trainmatrix.base.text import first_line
from trainmatrix.results import events
from trainmatrix.results.drift import against_baseline, undecided
from trainmatrix.results.outcomes import judge_cell, unproved_stacks
from trainmatrix.results.record import CHECK_WENT_WRONG, WENT_WRONG, Attempt, CellResult, Check, Outcome, Record, Speed
from trainmatrix.results.speed import against_baseline_speed
from trainmatrix.results.store import compact


class CellHistory:
    """One cell's attempts. A failure that was seen stays in them, whatever became of the attempt that had it."""

    def __init__(self) -> None:
        self.attempts: list[Attempt] = []
        # How many attempts ran to their end, which is what --retries counts.
        self.ended = 0
        self.running = False
        self.timings: list[dict[str, Speed]] = []
        self._checks: list[Check] = []
        self._provisional: list[Check] = []
        self._rerun: list[Check] = []

    @property
    def begun(self) -> bool:
        return bool(self.attempts) or self.running

    def add(self, event: events.CellEvent) -> None:
        match event:
            case events.CellStarted():
                self.abandon()
                self.running = True
            case events.CheckEnded():
                self._checks.append(compact(event.check))
                self._provisional = []
            case events.FailureSeen():
                (self._rerun if event.rerun else self._provisional).append(event.check)
            case events.AttemptEnded():
                self.ended += 1
                self._close(event.attempt)

    def abandon(self) -> None:
        """Give up an attempt that never ended. It is kept if a check had gone wrong in it."""
        if failed := self._failed_so_far():
            self.attempts.append(failed)
        self._checks, self._provisional, self._rerun, self.running = [], [], [], False

    def _failed_so_far(self) -> Attempt | None:
        checks = [*self._rerun, *self._checks, *self._provisional]
        if (verdict := judge_cell("finished", "", checks)).outcome != Outcome.FAILED:
            return None
        return Attempt(
            outcome=Outcome.FAILED, reason=verdict.reason, checks=checks, notes=["it did not run to its end"]
        )

    def _close(self, attempt: Attempt) -> None:
        checks = [*self._checks, *self._provisional]
        passed = _passed(checks)
        # A known issue that fails every rerun is still that issue. One that a rerun passed is flaky.
        rerun = [
            check.model_copy(update={"known_issue": None})
            for check in self._rerun
            if not check.known_issue or check.name in passed
        ]
        if rerun:
            self.attempts.append(
                Attempt(outcome=Outcome.FAILED, reason=judge_cell("finished", "", rerun).reason, checks=rerun)
            )
        self.attempts.append(compact(attempt.model_copy(update={"checks": checks})))
        self._checks, self._provisional, self._rerun, self.running = [], [], [], False

    def result(self, planned: events.Planned, without_attempt: Attempt | None = None) -> CellResult:
        attempts = [*self.attempts, *filter(None, [self._failed_so_far()])]
        if not attempts:
            assert without_attempt
            attempts = [without_attempt.model_copy(update={"checks": self._checks})]
        *earlier, last = attempts
        result = CellResult(id=planned.id, again=planned.again, earlier=earlier, timings=self.timings, **dict(last))
        if not earlier or last.outcome in WENT_WRONG:
            return result
        # An earlier failure remains the outcome unless what failed has passed since.
        recovered = last.outcome == Outcome.PASSED or all(attempt.outcome == Outcome.FAILED for attempt in earlier)
        if last.outcome == Outcome.SKIPPED or not recovered:
            result.outcome, result.reason = earlier[-1].outcome, f"{earlier[-1].reason}; its retry was {last.outcome}"
        elif remaining := _remaining_failure(earlier, last):
            attempt, how = remaining
            result.outcome, result.reason = attempt.outcome, f"{attempt.reason}; its retry {how}"
        else:
            result.outcome = Outcome.FLAKY
            result.reason = (
                f"{last.outcome} on attempt {len(attempts)}, after it {earlier[0].outcome}: {earlier[0].reason}"
            )
        return result


def _passed(checks: Sequence[Check]) -> set[str]:
    return {check.name for check in checks if check.outcome == "passed"}


def _remaining_failure(earlier: Sequence[Attempt], last: Attempt) -> tuple[Attempt, str] | None:
    """A check that went wrong and has not been seen to pass, with what the last attempt did in place of that."""
    passed, present = _passed(last.checks), {check.name: check for check in last.checks}
    for attempt in reversed(earlier):
        for check in attempt.checks:
            name = check.part_of or check.name
            if check.outcome in CHECK_WENT_WRONG and not check.known_issue and name not in passed:
                if name in present and present[name].known_issue:
                    return attempt, f"was {Outcome.KNOWN_ISSUE}"
                return attempt, f"{'skipped' if name in present else 'did not pass'} {name}"
    return None


class History:
    """The state of a run after the events that were added so far."""

    def __init__(self, start: events.RunStarted) -> None:
        self.start = start
        self._planned = list(start.cells)
        self.cells: dict[str, CellHistory] = defaultdict(CellHistory)
        self.finished: set[str] = set()
        self.header = start.record.model_copy(deep=True)
        self._unavailable: dict[str, events.SuiteFailed] = {}
        self._end: events.RunEnded | None = None
        # Whether any rank imported it, for each --with that could be watched.
        self._imported: dict[str, bool] = {}
        self._packages: dict[str, set[str]] = defaultdict(set)

    def add(self, event: events.Event) -> None:
        header = self.header
        header.seconds = max(header.seconds, event.at)
        match event:
            case events.RunResumed():
                for cell in self.cells.values():
                    cell.abandon()
                self._unavailable, self._end = {}, None
                header.strict = event.strict
                known = {machine.name for machine in header.stack.machines}
                header.stack.machines += [machine for machine in event.machines if machine.name not in known]
            case events.Timed():
                self.cells[event.cell].timings.append(event.speed)
            case events.RoundPlanned():
                header.scan, header.suspects = event.scan, event.suspects
                self._planned += event.cells
            case events.SuiteReady():
                header.stack.suites[event.suite] = event.stack
                header.overrides = [text for text in header.overrides if text not in event.displaced]
                header.notes = list(dict.fromkeys([*header.notes, *event.notes]))
            case events.SuiteFailed():
                self._unavailable[event.suite] = event
            case events.CellStarted() | events.CheckEnded() | events.FailureSeen():
                self.cells[event.cell].add(event)
            case events.AttemptEnded():
                self.cells[event.cell].add(event)
                self._imported |= {text: was or self._imported.get(text, False) for text, was in event.imported.items()}
                self._packages[events.Planned(id=event.cell).build].update(event.packages)
                if event.final:
                    self.finished.add(event.cell)
            case events.RunEnded():
                self._end = event

    def record(self, *, consume: bool = False) -> Record:
        """`consume` gives up each cell's history as its result is made, so that a large run is not in memory twice."""
        failed = [event for event in self._unavailable.values() if not event.skipped]
        problems = [f"{event.suite} could not be built: {event.reason}" for event in failed]
        stopped_by = self._end.problem if self._end else None
        problems += [stopped_by] if stopped_by else []
        notes = self.header.notes + [
            f"no rank imported anything of --with {text}, so the run may say nothing about it; "
            "imports in processes that a test starts are not seen"
            for text, imported in self._imported.items()
            if not imported
        ]
        interrupted = self._end is None or self._end.interrupted
        cells = [self._result(planned, consume) for planned in self._planned]
        cells = against_baseline(cells, self.header.baseline_of)
        problems += undecided(cells)
        # A shard may hold only the skipped cells of a stack. `merge` judges the whole.
        cells, unbounded = against_baseline_speed(cells, self.header.baseline_of, self.header.max_slowdown)
        problems += [] if self.header.shard and self.header.shard.count > 1 else unproved_stacks(cells) + unbounded
        suites = {
            name: stack.model_copy(update={"imported": sorted(self._packages[name] & stack.packages.keys())})
            for name, stack in self.header.stack.suites.items()
        }
        update = {
            "cells": cells,
            "stack": self.header.stack.model_copy(update={"suites": suites}),
            "problems": problems,
            "stopped_by": stopped_by,
            "notes": notes,
            "interrupted": interrupted,
        }
        return self.header.model_copy(update=update)

    def _result(self, planned: events.Planned, consume: bool) -> CellResult:
        cell = (self.cells.pop(planned.id, None) if consume else self.cells.get(planned.id)) or CellHistory()
        return compact(cell.result(planned, None if cell.attempts else self._without_attempt(planned, cell.running)))

    def _without_attempt(self, planned: events.Planned, running: bool) -> Attempt:
        if planned.outcome:
            return Attempt(outcome=planned.outcome, reason=planned.reason)
        if failure := self._unavailable.get(planned.build):
            if failure.skipped:
                return Attempt(outcome=Outcome.SKIPPED, reason=failure.reason)
            reason = f"its build failed: {first_line(failure.reason, 500)}"
        elif self._end and self._end.problem:
            reason = f"the run stopped: {first_line(self._end.problem, 500)}"
        else:
            reason = "the run was interrupted" + (" while it ran" if running else "")
        return Attempt(outcome=Outcome.NOT_RUN, reason=reason)


def replay(journal: Iterable[events.Event]) -> History | None:
    """None for a journal that was cut before the end of its first event."""
    rest = iter(journal)
    if not isinstance(start := next(rest, None), events.RunStarted):
        return None
    history = History(start)
    for event in rest:
        history.add(event)
    return history
