"""What a cell's checks add up to, and which of them went wrong."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainmatrix.results.record import CHECK_WENT_WRONG, WENT_WRONG, Attempt, CellResult, Check, Outcome
from trainmatrix_kit.wire.names import STACK

#: The check that the host adds to a cell, against the same cell on the first stack.
BASELINE_CHECK = "test_matches_baseline"
#: The same for its speed, where that is past the bound that the user set.
SPEED_CHECK = "test_speed"
PASSING = frozenset({Outcome.PASSED, Outcome.FLAKY})

# A test's further failures are checks of their own, named like `test_x [label]` or `test_x[1] (teardown)`.
_TEST_NAME = re.compile(r"([^\s\[]+(?:\[.*?\])?)(?: [\[(].*)?", re.DOTALL)
# The run's own -k, which ends a cell's `again`.
_KEYWORD = re.compile(r" -k ([\w@%+=:,./-]+|'[^']*')$")


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""


def judge_cell(status: str, reason: str, checks: Sequence[Check]) -> Verdict:
    """`status` and `reason` are those of the worker's `Done`."""
    stopped: Mapping[str, Outcome] = {"crashed": Outcome.CRASHED, "timed-out": Outcome.TIMED_OUT}
    if status in stopped:
        return Verdict(stopped[status], reason or status)
    wrong = [check for check in checks if check.outcome in CHECK_WENT_WRONG]
    if new := [check for check in wrong if not check.known_issue]:
        first_line = next(iter(new[0].message.strip().splitlines()), new[0].outcome)[:500]
        more = f" (and {len(new) - 1} more)" if len(new) > 1 else ""
        return Verdict(Outcome.FAILED, f"{new[0].name}: {first_line}{more}")
    if undecided := next((check for check in checks if check.inconclusive), None):
        return Verdict(Outcome.SKIPPED, f"not judged: {undecided.message.partition(chr(10))[0][:500]}")
    if wrong:
        return Verdict(Outcome.KNOWN_ISSUE, "; ".join(dict.fromkeys(str(check.known_issue) for check in wrong)))
    if any(check.outcome == "passed" for check in checks):
        return Verdict(Outcome.PASSED)
    if checks:
        reasons = list(dict.fromkeys(check.message for check in checks if check.message))[:3]
        return Verdict(Outcome.SKIPPED, ": ".join(["every check skipped", *filter(None, ["; ".join(reasons)])]))
    if status == "deselected":
        return Verdict(Outcome.SKIPPED, reason or "none of its checks was selected")
    return Verdict(Outcome.CRASHED, "it ended without the result of any check")


def unproved_stacks(cells: Sequence[CellResult]) -> list[str]:
    """A problem for each named stack on which every cell was left out. The others' passes say nothing about it."""
    outcomes: dict[str, list[CellResult]] = {}
    for cell in cells:
        if STACK in cell.axes and cell.outcome != Outcome.UNSUPPORTED:
            outcomes.setdefault(cell.axes[STACK], []).append(cell)
    idle = {name: own for name, own in outcomes.items() if all(cell.outcome == Outcome.SKIPPED for cell in own)}
    found = [f"nothing was proved on the stack {name}: {own[0].reason}" for name, own in idle.items()]
    return found if len(idle) < len(outcomes) else []


def label(check: Check) -> str:
    return f"{check.classname}::{check.name}" if check.classname else check.name


def went_wrong(check: Check) -> bool:
    return check.outcome in CHECK_WENT_WRONG and check.known_issue is None


def is_known_issue(check: Check, attempt: Attempt) -> bool:
    return check.outcome in CHECK_WENT_WRONG and bool(check.known_issue or attempt.outcome == Outcome.KNOWN_ISSUE)


def label_of_test(check: Check) -> str:
    """The label of the test that a check belongs to, which differs for a subtest or a teardown."""
    found = _TEST_NAME.fullmatch(check.name)
    return label(check).removesuffix(check.name[found.end(1) :] if found else "")


@dataclass(frozen=True, kw_only=True, slots=True)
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
        alone = (name := self.cell.name) and name.devices == 1
        where = f" (rank {ranks[0]})" if len(ranks) == 1 and not alone else ""
        return f"{self.check.outcome.upper()} {self.cell.id} {label(self.check)}{where}"

    @property
    def again(self) -> str | None:
        return again(self.cell, self.check)


def again(cell: CellResult, check: Check | None) -> str | None:
    if cell.again is None or check is None or not (test := _TEST_NAME.fullmatch(check.name)):
        return cell.again
    if check.name in (BASELINE_CHECK, SPEED_CHECK) and (name := cell.name):
        bound = [
            f"--max-slowdown {one.margin:g}" for one in cell.speed if one.unit != "MiB" and check.name == SPEED_CHECK
        ]
        return " ".join(
            [cell.again.replace(shlex.quote(cell.id), shlex.quote(name.with_axis(STACK, "*").id), 1), *bound[:1]]
        )
    # A -k expression has no quoting, so a name is cut at the first character that pytest would refuse.
    base, bracket, parameters = test[1].partition("[")
    if not (word := re.match(r"[\w:+\-.\[\]/]+", base.rpartition("::")[2] + bracket + parameters)):
        return cell.again
    return f"{_KEYWORD.sub('', cell.again)} -k {shlex.quote(word[0])}"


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
