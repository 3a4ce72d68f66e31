"""junit.xml in Jenkins's dialect: one <testsuite> for each planned cell, which always shows the cell's outcome.

Where the run fails for a reason that is no cell's outcome, one more suite says why. So the file is never green when the
exit code is not 0.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from junitparser import Error, Failure, Skipped, SystemOut
from junitparser.xunit2 import FlakyFailure, RerunFailure, TestCase, TestSuite

from trainmatrix.base.text import clip, first_line, printable, some
from trainmatrix.reports.overview import SKIPPED_MODULES, skipped_modules, verdict
from trainmatrix.results.junit_record import INTERRUPTED, NOTHING_PASSED, PROPERTY, STRICT, WHOLE_CELL, WHOLE_RUN
from trainmatrix.results.outcomes import again, failed_checks, is_known_issue, label, label_of_test
from trainmatrix.results.record import CHECK_WENT_WRONG, WENT_WRONG, CellResult, Check, CheckOutcome, Outcome, Record
from trainmatrix.results.store import read_log

_TEXT = 32_000
_LOG = 16_000
_ALL_LOGS = 4_000_000
_MOST_CASES_WITH_LOGS = 5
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


def stream(record: Record, folder: Path) -> Iterator[bytes]:
    """Yields one test case at a time. junitparser would hold the whole file, and recount it for each added case."""
    suites = [(cell, _as_shown(cell)) for cell in record.cells]
    run = CellResult(id=WHOLE_RUN, outcome=Outcome.FAILED)
    if of_run := _failures_of_run(record):
        suites.append((run, of_run))
    totals = Counter(check.outcome for _, checks in suites for check in checks)
    logs = sum(len(cell.logs) * len(_cases_with_logs(cell, checks)) for cell, checks in suites)
    log_limit = min(_LOG, _ALL_LOGS // max(logs, 1))
    counts = f'tests="{totals.total()}" failures="{totals["failed"]}" errors="{totals["error"]}"'
    yield b"<?xml version='1.0' encoding='utf-8'?>\n"
    yield f'<testsuites name="trainmatrix" {counts} time="{_time(record.seconds)}">\n'.encode()
    for cell, checks in suites:
        properties = {"run": "failed"} if cell is run else _properties(cell)
        properties |= _properties_of_run(record)
        yield _suite(cell, checks, properties).tostring().removesuffix(b"</testsuite>") + b"\n"
        with_logs, earlier = _cases_with_logs(cell, checks), _earlier_failures(cell)
        output = _logs(cell, folder, log_limit) if with_logs else ""
        for place, check in enumerate(checks):
            case = _case(cell, check, earlier.pop(label(check), []))
            if output and place in with_logs:
                case.append(SystemOut(output))
            yield case.tostring() + b"\n"
        yield b"</testsuite>\n"
    yield b"</testsuites>\n"


def _failures_of_run(record: Record) -> list[Check]:
    found = [
        Check(name=f"problem {number}", outcome="error", message=problem)
        for number, problem in enumerate(record.problems, 1)
    ]
    found += [
        Check(name=f"suspect {', '.join(one.nodes)}", outcome="failed", message=str(one)) for one in record.suspects
    ]
    for one in record.scan.undecided if record.scan else ():
        found.append(Check(name=f"undecided {some(one.nodes)}", outcome="error", message=str(one)))
    if record.interrupted:
        found.append(Check(name=INTERRUPTED, outcome="error", message=verdict(record)))
    if cells := record.strict_failures():
        reasons = [f"{cell.id}: {_objection(cell)}" for cell in cells]
        message = f"--strict refuses {reasons[0]}" + (f" (and {len(cells) - 1:,} more)" if len(cells) > 1 else "")
        found.append(Check(name=STRICT, outcome="failed", message=message, details="\n".join(reasons)))
    shown_by_a_cell = any(_SHOWN_AS[cell.outcome] in CHECK_WENT_WRONG for cell in record.cells)
    if record.exit_code() and not found and not shown_by_a_cell:
        found.append(Check(name=NOTHING_PASSED, outcome="error", message=verdict(record)))
    return found


def _objection(cell: CellResult) -> str:
    if cell.outcome in (Outcome.SKIPPED, Outcome.FLAKY):
        return f"{cell.outcome}: {first_line(cell.reason)}"
    return f"{SKIPPED_MODULES.lower()}: {some(skipped_modules(cell), 10)}"


def _cases_with_logs(cell: CellResult, checks: list[Check]) -> list[int]:
    """GitLab shows output only inside a test case that failed. The last such case is the cell's own, if it has one."""
    if cell.outcome not in WENT_WRONG or not cell.logs:
        return []
    places = [place for place, check in enumerate(checks) if check.outcome in CHECK_WENT_WRONG]
    return places[:-1][: _MOST_CASES_WITH_LOGS - 1] + places[-1:]


def _as_shown(cell: CellResult) -> list[Check]:
    checks = [_excused(check, cell) for check in cell.checks]
    wanted = _SHOWN_AS[cell.outcome]
    shown = {check.outcome for check in checks}
    if cell.outcome == Outcome.FAILED:
        visible = bool(shown & {"failed", "error"})
    elif cell.outcome == Outcome.FLAKY:
        visible = WHOLE_CELL not in _earlier_failures(cell)
    else:
        # Why a cell crashed is in its reason, which no check's own error gives.
        visible = wanted in shown and wanted != "error"
    if not visible:
        stacks = "\n".join(f"rank {rank}:\n{stack}" for rank, stack in cell.stacks.items())
        checks.append(Check(name=WHOLE_CELL, outcome=wanted, message=cell.reason or cell.outcome, details=stacks))
    return checks


def _excused(check: Check, cell: CellResult) -> Check:
    if is_known_issue(check, cell):
        message = f"known issue: {check.known_issue or cell.reason}"
        details = f"{check.message}\n{check.details}"
        return check.model_copy(update={"outcome": "skipped", "message": message, "details": details})
    return check


def _properties_of_run(record: Record) -> dict[str, str]:
    """The schema has no place for properties of the whole file, so each suite repeats these."""
    shard = record.shard
    return {
        "keyword": record.keyword or "",
        "strict": "true" if record.strict else "",
        "shard": f"{shard.index}/{shard.count} of {shard.plan}" if shard else "",
    }


def _properties(cell: CellResult) -> dict[str, str]:
    found = {"outcome": cell.outcome.value, "reason": cell.reason, "again": cell.again or ""}
    found |= {f"axis.{axis}": value for axis, value in cell.axes.items()}
    for name, values in (("shim", cell.shims), ("skipped-module", cell.skipped_modules)):
        found |= {f"{name}.{number}": value for number, value in enumerate(values, 1)}
    return found


def _suite(cell: CellResult, checks: list[Check], properties: dict[str, str]) -> TestSuite:
    suite = TestSuite(printable(cell.id))
    found = Counter(check.outcome for check in checks)
    suite.tests, suite.failures, suite.errors = len(checks), found["failed"], found["error"]
    suite.skipped, suite.time = found["skipped"], _time(cell.seconds)
    suite.hostname = cell.node and printable(cell.node)
    for name, value in properties.items():
        if value:
            suite.add_property(PROPERTY + name, _clean(value))
    return suite


def _earlier_failures(cell: CellResult) -> dict[str, list[Check]]:
    """Earlier attempts' failures, by the label of their test case. Any that has none goes under `WHOLE_CELL`."""
    found = defaultdict(list)
    labels = {label(check) for check in cell.checks} if cell.earlier else set()
    for attempt in cell.earlier:
        failed = failed_checks(attempt)
        for check in failed:
            home = next((name for name in (label(check), label_of_test(check)) if name in labels), WHOLE_CELL)
            found[home].append(check)
        if attempt.outcome in WENT_WRONG and not (failed and attempt.outcome == Outcome.FAILED):
            found[WHOLE_CELL].append(Check(name=WHOLE_CELL, outcome="failed", message=attempt.reason))
    if cell.outcome == Outcome.FLAKY and not any(
        check.outcome == "passed" and label(check) in found for check in cell.checks
    ):
        found.setdefault(WHOLE_CELL, [Check(name=WHOLE_CELL, outcome="failed", message=cell.reason)])
    return found


def _case(cell: CellResult, check: Check, earlier: list[Check]) -> TestCase:
    whole = check.name == WHOLE_CELL
    case = TestCase(_clean(check.name), _clean(check.classname or cell.id), _time(check.seconds))
    if check.outcome != "passed":
        result = _RESULTS[check.outcome](_clean(check.message), cell.outcome.value if whole else None)
        command = None if check.outcome == "skipped" else again(cell, None if whole else check)
        # GitLab shows only the element's text, and not its message.
        message = "" if check.message in check.details else check.message
        result.text = _clean("\n".join(filter(None, [message, check.details, command and f"again: {command}"])))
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
