"""From a run's events to its record, in which every planned cell has exactly one outcome."""

from collections import defaultdict
from collections.abc import Iterable

from trainmatrix.execution import events
from trainmatrix.record import CHECK_WENT_WRONG, WENT_WRONG, Attempt, CellResult, Check, Outcome, Record


class History:
    """What a journal says so far."""

    def __init__(self, start: events.RunStarted) -> None:
        self.start = start
        self.attempts: dict[str, list[Attempt]] = defaultdict(list)
        self.finished: set[str] = set()
        self.header = start.record.model_copy(deep=True)
        self._open: dict[str, list[Check]] = {}
        self._unavailable: dict[str, str] = {}
        self._end: events.RunEnded | None = None

    def add(self, event: events.Event) -> None:
        self.header.seconds = max(self.header.seconds, event.at)
        match event:
            case events.RunResumed():
                self._open, self._unavailable, self._end = {}, {}, None
                self.header.strict = event.strict
            case events.SuiteReady():
                self.header.stack.suites[event.suite] = event.stack
            case events.SuiteFailed():
                self._unavailable[event.suite] = event.reason
            case events.CellStarted():
                self._open[event.cell] = []
            case events.CheckEnded():
                self._open.setdefault(event.cell, []).append(event.check)
            case events.AttemptEnded():
                checks = self._open.pop(event.cell, [])
                self.attempts[event.cell].append(event.attempt.model_copy(update={"checks": checks}))
                if event.final:
                    self.finished.add(event.cell)
            case events.RunEnded():
                self._end = event

    def record(self) -> Record:
        problems = [f"{suite} could not be built: {reason}" for suite, reason in self._unavailable.items()]
        problems += [self._end.problem] if self._end and self._end.problem else []
        interrupted = self._end is None or self._end.interrupted
        cells = [self._result(planned) for planned in self.start.cells]
        return self.header.model_copy(update={"cells": cells, "problems": problems, "interrupted": interrupted})

    def _result(self, planned: events.Planned) -> CellResult:
        attempts = self.attempts.get(planned.id) or [self._without_attempt(planned)]
        *earlier, last = attempts
        result = CellResult(id=planned.id, again=planned.again, earlier=earlier, **dict(last))
        if earlier and last.outcome in (Outcome.SKIPPED, Outcome.KNOWN_ISSUE):
            # Only a pass takes back a failure.
            result.outcome, result.reason = earlier[-1].outcome, f"{earlier[-1].reason}; its retry was {last.outcome}"
        elif last.outcome not in WENT_WRONG and (dodged := _dodged(earlier, last)):
            attempt, check = dodged
            result.outcome, result.reason = attempt.outcome, f"{attempt.reason}; its retry skipped {check}"
        elif earlier and last.outcome not in WENT_WRONG:
            result.outcome = Outcome.FLAKY
            result.reason = (
                f"{last.outcome} on attempt {len(attempts)}, after it {earlier[0].outcome}: {earlier[0].reason}"
            )
        return result

    def _without_attempt(self, planned: events.Planned) -> Attempt:
        if planned.outcome:
            return Attempt(outcome=planned.outcome, reason=planned.reason)
        if failure := self._unavailable.get(planned.id.partition("/")[0]):
            reason = f"its build failed: {_first_line(failure)}"
        elif self._end and self._end.problem:
            reason = f"the run stopped: {_first_line(self._end.problem)}"
        else:
            reason = "the run was interrupted" + (" while it ran" if planned.id in self._open else "")
        return Attempt(outcome=Outcome.NOT_RUN, reason=reason, checks=self._open.get(planned.id, []))


def replay(journal: Iterable[events.Event]) -> History | None:
    """None for a journal that was cut before the end of its first event."""
    rest = iter(journal)
    if not isinstance(start := next(rest, None), events.RunStarted):
        return None
    history = History(start)
    for event in rest:
        history.add(event)
    return history


def _dodged(earlier: list[Attempt], last: Attempt) -> tuple[Attempt, str] | None:
    """A check that went wrong and that the last attempt skipped, so that it has not been seen to pass."""
    skipped = {check.name for check in last.checks if check.outcome == "skipped"}
    for attempt in reversed(earlier):
        for check in attempt.checks:
            if check.outcome in CHECK_WENT_WRONG and not check.known_issue and check.name in skipped:
                return attempt, check.name
    return None


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:500]
