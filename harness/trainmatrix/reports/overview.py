"""What every report says in the same words: the verdict, the counts, the failures and the remarks."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from trainmatrix.record import WENT_WRONG, Attempt, CellResult, Check, Outcome, Record
from trainmatrix.reports.text import duration, first_line, plural

MARKS = {
    Outcome.PASSED: "✓",
    Outcome.FAILED: "✗",
    Outcome.CRASHED: "!",
    Outcome.TIMED_OUT: "T",
    Outcome.FLAKY: "~",
    Outcome.KNOWN_ISSUE: "K",
    Outcome.SKIPPED: "S",
    Outcome.UNSUPPORTED: "–",
    Outcome.NOT_RUN: "?",
}
PASSING = frozenset({Outcome.PASSED, Outcome.FLAKY})


def counts(record: Record) -> dict[Outcome, int]:
    found = Counter(cell.outcome for cell in record.cells)
    return {outcome: found[outcome] for outcome in Outcome}


def tally(record: Record) -> str:
    found = ", ".join(f"{count:,} {outcome}" for outcome, count in counts(record).items() if count)
    return plural(len(record.cells), "cell") + (f": {found}" if found else "")


def check_tally(record: Record) -> str:
    found = Counter(check.outcome for cell in record.cells for check in cell.checks)
    parts = ", ".join(f"{found[name]:,} {name}" for name in ("passed", "failed", "error", "skipped") if found[name])
    return plural(found.total(), "check") + (f": {parts}" if parts else "")


def verdict(record: Record) -> str:
    """The exit code in words."""
    found, total = counts(record), plural(len(record.cells), "cell")
    wrong = sum(found[outcome] for outcome in WENT_WRONG)
    match record.exit_code():
        case 0:
            return f"Passed: {sum(found[outcome] for outcome in PASSING):,} of {total} passed and none went wrong"
        case 130:
            return f"Interrupted: {found[Outcome.NOT_RUN]:,} of {total} did not run, {wrong:,} went wrong"
        case 1 if wrong:
            return f"Failed: {wrong:,} of {total} went wrong"
        case 1:
            return f"Failed: {found[Outcome.SKIPPED] + found[Outcome.FLAKY]:,} of {total} skipped or flaky (--strict)"
    if found[Outcome.NOT_RUN]:
        return f"Incomplete: {found[Outcome.NOT_RUN]:,} of {total} did not run"
    if record.problems:
        return f"Incomplete: {plural(len(record.problems), 'problem')} left the result in doubt"
    return "Nothing was proved: no cell passed"


def setting(record: Record) -> list[str]:
    """Where and how the run was made, in a few words each."""
    parts = [f"runtime {record.runtime}", f"accelerator {record.accelerator}", duration(record.seconds)]
    if record.shard:
        parts.append(f"shard {record.shard.index} of {record.shard.count}")
    if record.seed:
        parts.append(f"seed {record.seed}")
    return parts + [f"with {requirement}" for requirement in record.overrides]


def label(check: Check) -> str:
    return f"{check.classname}::{check.name}" if check.classname else check.name


def went_wrong(check: Check) -> bool:
    return check.outcome in ("failed", "error") and check.known_issue is None


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A check that failed, or a cell that went wrong outside its checks."""

    cell: CellResult
    check: Check | None
    message: str

    @property
    def heading(self) -> str:
        if self.check is None:
            return f"{self.cell.outcome.upper()} {self.cell.id}"
        ranks = self.check.ranks
        where = f" (rank {ranks[0]})" if len(ranks) == 1 and not self.cell.id.endswith("/1") else ""
        return f"{self.check.outcome.upper()} {self.cell.id} {label(self.check)}{where}"

    @property
    def again(self) -> str | None:
        return again(self.cell, self.check)


def again(cell: CellResult, check: Check | None) -> str | None:
    if cell.again is None or check is None:
        return cell.again
    # A -k expression has no quoting, so a name is cut at the first character that pytest would refuse.
    base, bracket, parameters = check.name.partition("[")
    word = re.match(r"[\w:+\-.\[\]/]*", base.rpartition("::")[2] + bracket + parameters)
    if not word or not word[0] or (" " in base):
        return cell.again
    return f"{cell.again} -k {shlex.quote(word[0])}"


def failed_checks(attempt: Attempt) -> list[Check]:
    return [check for check in attempt.checks if went_wrong(check)]


def failures(cell: CellResult) -> list[Failure]:
    """What went wrong in a cell, with what ended it first."""
    if cell.outcome not in WENT_WRONG:
        return []
    found = [Failure(cell=cell, check=check, message=check.message or check.details) for check in failed_checks(cell)]
    if cell.outcome != Outcome.FAILED or not found:
        found.insert(0, Failure(cell=cell, check=None, message=cell.reason))
    return found


def remarks(record: Record) -> dict[str, dict[str, list[str]]]:
    """What else a reader should know, by kind: each remark with the cells that it is about."""

    def reasons(outcome: Outcome) -> dict[str, list[str]]:
        return _grouped((cell.reason, cell.id) for cell in record.cells if cell.outcome == outcome)

    kinds: dict[str, dict[str, list[str]]] = {
        "Not run": reasons(Outcome.NOT_RUN),
        "Flaky": reasons(Outcome.FLAKY),
        "Known issues": reasons(Outcome.KNOWN_ISSUE),
        "Skipped": reasons(Outcome.SKIPPED),
        "Shims": _grouped((shim, cell.id) for cell in record.cells for shim in cell.shims),
        "Notes": {first_line(note, 500): [] for note in record.notes}
        | _grouped((note, cell.id) for cell in record.cells for note in cell.notes),
    }
    return {kind: found for kind, found in kinds.items() if found}


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for text, cell in pairs:
        groups[first_line(text, 500) or "no reason given"].append(cell)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))
