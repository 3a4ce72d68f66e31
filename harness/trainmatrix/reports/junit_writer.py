"""junit.xml in Jenkins's dialect: one <testsuite> for each planned cell, which always shows the cell's outcome."""

import io
import math
from collections import Counter, defaultdict
from pathlib import Path

from junitparser import Error, Failure, JUnitXml, Skipped, SystemOut
from junitparser.xunit2 import FlakyFailure, RerunFailure, TestCase, TestSuite

from trainmatrix.record import WENT_WRONG, CellResult, Check, CheckOutcome, Outcome, Record
from trainmatrix.reports.overview import again, failed_checks, label
from trainmatrix.reports.store import read_log
from trainmatrix.reports.text import clip, printable

# The test case that stands for a cell whose checks do not show its outcome.
WHOLE_CELL = "(cell)"
PROPERTY = "trainmatrix."

_TEXT = 32_000
_LOG = 16_000
_ALL_LOGS = 4_000_000
_RESULTS = {"failed": Failure, "error": Error, "skipped": Skipped}
_SHOWN_AS: dict[Outcome, CheckOutcome] = {
    Outcome.PASSED: "passed",
    Outcome.FLAKY: "passed",
    Outcome.FAILED: "failed",
    Outcome.CRASHED: "error",
    Outcome.TIMED_OUT: "error",
    Outcome.NOT_RUN: "error",
    Outcome.KNOWN_ISSUE: "skipped",
    Outcome.SKIPPED: "skipped",
    Outcome.UNSUPPORTED: "skipped",
}


def render(record: Record, folder: Path) -> bytes:
    # junitparser's add_testsuite and add_testcase rescan all that came before, so we append and count ourselves.
    root = JUnitXml("trainmatrix")
    totals: Counter[str] = Counter()
    logs = sum(len(cell.logs) for cell in record.cells if cell.outcome in WENT_WRONG)
    log_limit = min(_LOG, _ALL_LOGS // max(logs, 1))
    for cell in record.cells:
        checks = _as_shown(cell)
        suite = _suite(cell, checks)
        if cell.outcome in WENT_WRONG and (output := _logs(cell, folder, log_limit)):
            suite.append(SystemOut(output))
        root.append(suite)
        totals.update(check.outcome for check in checks)
    root.tests, root.failures, root.errors = totals.total(), totals["failed"], totals["error"]
    root.time = _time(record.seconds)
    buffer = io.BytesIO()
    root.write(buffer)
    return buffer.getvalue() + b"\n"


def _as_shown(cell: CellResult) -> list[Check]:
    checks = [_excused(check, cell) for check in cell.checks]
    wanted = _SHOWN_AS[cell.outcome]
    shown = {check.outcome for check in checks}
    if cell.outcome == Outcome.FAILED:
        visible = bool(shown & {"failed", "error"})
    elif cell.outcome == Outcome.FLAKY:
        names = {label(check) for check in checks if check.outcome == "passed"}
        visible = any(label(check) in names for attempt in cell.earlier for check in failed_checks(attempt))
    else:
        # Why a cell crashed is in its reason, which no check's own error gives.
        visible = wanted in shown and wanted != "error"
    if not visible:
        stacks = "\n".join(f"rank {rank}:\n{stack}" for rank, stack in cell.stacks.items())
        checks.append(Check(name=WHOLE_CELL, outcome=wanted, message=cell.reason or cell.outcome, details=stacks))
    return checks


def _excused(check: Check, cell: CellResult) -> Check:
    if check.outcome in ("failed", "error") and (check.known_issue or cell.outcome == Outcome.KNOWN_ISSUE):
        message = f"known issue: {check.known_issue or cell.reason}"
        details = f"{check.message}\n{check.details}"
        return check.model_copy(update={"outcome": "skipped", "message": message, "details": details})
    return check


def _suite(cell: CellResult, checks: list[Check]) -> TestSuite:
    suite = TestSuite(printable(cell.id))
    found = Counter(check.outcome for check in checks)
    suite.tests, suite.failures, suite.errors = len(checks), found["failed"], found["error"]
    suite.skipped, suite.time = found["skipped"], _time(cell.seconds)
    suite.hostname = cell.node and printable(cell.node)
    for name, value in (("outcome", cell.outcome.value), ("reason", cell.reason), ("again", cell.again)):
        if value:
            suite.add_property(PROPERTY + name, _clean(value))
    earlier = _earlier_failures(cell)
    for check in checks:
        suite.append(_case(cell, check, earlier.get(label(check), [])))
    return suite


def _earlier_failures(cell: CellResult) -> dict[str, list[Check]]:
    found = defaultdict(list)
    for attempt in cell.earlier:
        for check in failed_checks(attempt):
            found[label(check)].append(check)
        if attempt.outcome in WENT_WRONG:
            found[WHOLE_CELL].append(Check(name=WHOLE_CELL, outcome="failed", message=attempt.reason))
    if cell.outcome == Outcome.FLAKY and not found:
        found[WHOLE_CELL].append(Check(name=WHOLE_CELL, outcome="failed", message=cell.reason))
    return found


def _case(cell: CellResult, check: Check, earlier: list[Check]) -> TestCase:
    whole = check.name == WHOLE_CELL
    case = TestCase(_clean(check.name), _clean(check.classname or cell.id), _time(check.seconds))
    if check.outcome != "passed":
        result = _RESULTS[check.outcome](_clean(check.message), cell.outcome.value if whole else None)
        command = None if check.outcome == "skipped" else again(cell, None if whole else check)
        result.text = _clean("\n".join(filter(None, [check.details or check.message, command and f"again: {command}"])))
        case.append(result)
    elif check.details:
        case.append(SystemOut(_clean(check.details)))
    for attempt in earlier:
        retried = (FlakyFailure if check.outcome == "passed" else RerunFailure)(_clean(attempt.message), "failed")
        retried.stack_trace = _clean(attempt.details)
        case.append(retried)
    return case


def _logs(cell: CellResult, folder: Path, limit: int) -> str:
    logs = {rank: read_log(folder, path, limit) for rank, path in cell.logs.items()}
    return "\n".join(f"--- {printable(rank)} ---\n{log}" for rank, log in logs.items() if log)


def _clean(text: str) -> str:
    return printable(clip(text, _TEXT))


def _time(seconds: float) -> float:
    # The schema takes neither a sign nor an exponent, which str() gives a float outside this range.
    return round(seconds, 3) if math.isfinite(seconds) and 0 < seconds < 1e15 else 0.0
