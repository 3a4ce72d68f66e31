"""What each release of a bug must show, and whether a run's record shows it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from replay.table import Bug
from trainmatrix.base.text import first_line
from trainmatrix.results.record import CHECK_WENT_WRONG, Check, Outcome, Record
from trainmatrix_kit.wire.names import check_matches

_EXCEPTION = re.compile(r"(rank \d+: )?[\w.]*(Error|Exception)\b")


@dataclass(frozen=True)
class Claim:
    """What the table says of one bug on one stack."""

    bug: Bug
    expected: Literal["fails", "passes", "is a known issue"]
    #: None for the locked versions.
    release: str | None = None
    further_pins: tuple[str, ...] = ()

    @property
    def pins(self) -> tuple[str, ...]:
        return (f"{self.bug.package}=={self.release}", *sorted(self.further_pins)) if self.release else ()

    def __str__(self) -> str:
        return f"{self.bug.name} {self.expected} on {self.release or 'the locked versions'}"


class Verdict(NamedTuple):
    holds: bool
    seen: str


def claims(bug: Bug) -> Iterator[Claim]:
    yield Claim(bug, "fails", bug.fails, bug.pins + bug.fails_pins)
    yield Claim(bug, "passes", bug.passes, bug.pins + bug.passes_pins) if bug.passes else Claim(bug, "is a known issue")


def judge(claim: Claim, record: Record) -> Verdict:
    bug = claim.bug
    cell = next((cell for cell in record.cells if cell.id == bug.cell), None)
    if cell is None or cell.outcome in (Outcome.NOT_RUN, Outcome.UNSUPPORTED):
        reasons = [*record.problems, cell.reason if cell else "no suite has that cell"]
        return Verdict(False, f"{bug.cell} did not run: {first_line(reasons[0])}")
    parts = [check for check in cell.checks if check_matches(check.part_of or check.name, [str(bug.check)])]
    if all(part.outcome == "skipped" for part in parts):
        reason = parts[0].message if parts else cell.reason or "the cell has no such check"
        return Verdict(False, f"{bug.check} did not run: {first_line(reason)}")
    wrong = [part for part in parts if part.outcome in CHECK_WENT_WRONG]
    if claim.expected != "passes":
        return _judge_bad_release(claim, wrong)
    if cell.outcome in (Outcome.CRASHED, Outcome.TIMED_OUT):
        return Verdict(False, f"the cell ended as {cell.outcome}: {first_line(cell.reason)}")
    return _judge_good_release(bug, wrong)


def _judge_bad_release(claim: Claim, wrong: Sequence[Check]) -> Verdict:
    showing = [part for part in wrong if _shows(claim.bug, part)]
    if not showing:
        return Verdict(False, f"it failed in another way: {first_line(wrong[0].message)}" if wrong else "it passed")
    if claim.expected == "is a known issue" and (unknown := [part for part in showing if not part.known_issue]):
        return Verdict(False, f"no rule of the suite knows this failure: {first_line(unknown[0].message)}")
    return Verdict(True, first_line(showing[0].message))


def _judge_good_release(bug: Bug, wrong: Sequence[Check]) -> Verdict:
    """Another part of the check may have a known issue. This bug may not, even if a rule excuses it."""
    for part in wrong:
        if not part.known_issue or _shows(bug, part):
            return Verdict(False, f"it failed: {first_line(part.message)}")
        if not part.part_of and _raised(part):
            return Verdict(False, f"a known issue ended the check early: {first_line(part.message)}")
    return Verdict(True, f"apart from a known issue: {first_line(str(wrong[0].known_issue))}" if wrong else "")


def _raised(part: Check) -> bool:
    """The built-in checks fail with a sentence, so a message that starts with an exception's name is not theirs."""
    return part.outcome != "failed" or bool(_EXCEPTION.match(part.message))


def _shows(bug: Bug, part: Check) -> bool:
    raised = _raised(part) or part.message.startswith("raises ")
    return not raised and bool(re.search(str(bug.message), part.message))
