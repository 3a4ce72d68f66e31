"""What changed between two runs."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from trainmatrix.base.text import first_line, plural, scientific
from trainmatrix.results.drift import drifts
from trainmatrix.results.outcomes import PASSING, again, failures, label, label_of_test, went_wrong
from trainmatrix.results.record import (
    CHECK_WENT_WRONG,
    WENT_WRONG,
    CellResult,
    Check,
    Measure,
    Outcome,
    Record,
    SpeedChange,
)
from trainmatrix.results.speed import speed_changes, unmeasured

# An error has grown markedly when it has tripled and is no longer lost in the rounding far below its limit.
GROWTH = 3.0
LEAST_SHARE_OF_LIMIT = 0.05
# A number in a check's evidence comes with no tolerance. It is listed once it has changed by this share of the smaller
# value, and counts as drift if it is a loss.
RECORDED_CHANGE = 0.25
_LOSS = re.compile(r"(.*[ _/.-])?loss(es)?", re.IGNORECASE)


class Kind(StrEnum):
    NEWLY_FAILING = "Newly failing"
    DRIFTED = "Drifted"
    NOT_COMPARABLE = "Not comparable"
    SLOWER = "Slower"
    MORE_MEMORY = "More memory"
    MISSING = "Missing"
    NO_LONGER_RUNNING = "No longer running"
    ERROR_GREW = "Errors that grew"
    RECORDED = "Recorded numbers that changed"
    NEWLY_FLAKY = "Newly flaky"
    STILL_FAILING = "Still failing"
    FIXED = "Fixed"
    NEW = "New"
    SPEED_INCONCLUSIVE = "Speed inconclusive"
    NO_SLOWER = "No slower"


@dataclass(frozen=True, kw_only=True)
class Change:
    kind: Kind
    cell: str
    check: str = ""
    detail: str = ""
    regression: bool = False
    again: str | None = None
    # Whether it leaves open what the user asked to know.
    doubt: bool = False

    def __str__(self) -> str:
        return ": ".join(filter(None, [f"{self.cell} {self.check}".strip(), self.detail]))


def compare(before: Record, after: Record) -> list[Change]:
    old, new = ({cell.id: cell for cell in record.cells} for record in (before, after))
    narrowed = _narrowed(before, after)
    changes = [change for name in new | old for change in _of_cell(old.get(name), new.get(name), narrowed=narrowed)]
    same_seed = before.seed == after.seed
    return changes + [change for name in new if name in old for change in _of_numbers(old[name], new[name], same_seed)]


def of_speed(before: Record, after: Record, bound: float | None) -> list[Change]:
    """Being slower is a regression only past a bound."""
    earlier = {cell.id: cell for cell in before.cells}
    pairs = [(earlier[cell.id], cell) for cell in after.cells if cell.id in earlier]
    found = zip(pairs, speed_changes(pairs, bound), strict=True)
    changes = speed_as_changes({new.id: own for (_, new), own in found}, bounded=bound is not None)
    if bound is None:
        return changes
    lacks = [(new.id, f"it has no {name}") for old, new in pairs for name in unmeasured(old, new)[:1]]
    if all(change.kind == Kind.MORE_MEMORY for change in changes):
        lacks.append(("", "no cell measured a time or a bandwidth in both runs"))
    return changes + [Change(kind=Kind.SPEED_INCONCLUSIVE, cell=cell, detail=why, doubt=True) for cell, why in lacks]


def speed_as_changes(cells: Mapping[str, Sequence[SpeedChange]], *, bounded: bool) -> list[Change]:
    """One for each cell and verdict, and a single one for all the cells that were not launched often enough."""
    changes, untimed = [], []
    for cell, own in cells.items():
        if own and not any(one.interval for one in own):
            untimed.append(cell)
            continue
        timed = [one for one in own if one.unit != "MiB"]
        memory = [one for one in own if one.unit == "MiB" and one.verdict == "slower"]
        changes += [Change(kind=Kind.MORE_MEMORY, cell=cell, detail=str(one)) for one in memory]
        slower, unknown = ([one for one in timed if one.verdict == word] for word in ("slower", "inconclusive"))
        changes += [Change(kind=Kind.SLOWER, cell=cell, detail=str(one), regression=bounded) for one in slower]
        if rest := [] if slower else unknown or timed:
            worst = max(rest, key=lambda one: one.interval[1] if one.interval else math.inf)
            detail = str(worst) + (f"; and {len(rest) - 1} more" if rest[1:] else "")
            kind = Kind.SPEED_INCONCLUSIVE if unknown else Kind.NO_SLOWER
            changes.append(Change(kind=kind, cell=cell, detail=detail, doubt=bounded and bool(unknown)))
    if untimed:
        detail = f"{plural(len(untimed), 'cell')} had too few launches for a verdict; give both sides --launches 6"
        changes.append(Change(kind=Kind.SPEED_INCONCLUSIVE, cell="", detail=detail, doubt=bounded))
    return changes


def _of_numbers(old: CellResult, new: CellResult, same_seed: bool) -> Iterator[Change]:
    for drift in drifts(old, new):
        comparable = drift.comparable and same_seed
        yield Change(
            kind=Kind.DRIFTED if comparable else Kind.NOT_COMPARABLE,
            cell=new.id,
            check=drift.check,
            detail=drift.detail if same_seed else "the runs have different seeds",
            regression=comparable,
        )
    earlier = _by_name(old)
    for key, check in _by_name(new).items() if same_seed else ():
        for name, value in check.evidence.items():
            if key in earlier and (detail := _recorded_change(earlier[key].evidence.get(name), value)):
                is_loss = bool(_LOSS.fullmatch(name))
                kind = Kind.DRIFTED if is_loss else Kind.RECORDED
                yield Change(kind=kind, cell=new.id, check=key[0], detail=f"{name} {detail}", regression=is_loss)


def _recorded_change(old: object, new: object) -> str | None:
    """Of a number, a list of numbers, or the numbers of several ranks."""
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = list(old.values()), list(new.values())
    if isinstance(old, list) and isinstance(new, list):
        return next(filter(None, map(_recorded_change, old, new)), None)
    if type(old) not in (int, float) or type(new) not in (int, float):
        return None
    assert isinstance(old, int | float) and isinstance(new, int | float)
    is_near = abs(new - old) <= RECORDED_CHANGE * min(abs(old), abs(new))
    return None if is_near else f"went from {old:.6g} to {new:.6g}"


def doubts(before: Record, after: Record, changes: Sequence[Change]) -> list[str]:
    """The reasons why the later run may hold a regression that the comparison cannot see."""
    outcomes = Counter(cell.outcome for cell in after.cells)
    left_out = any(change.kind in (Kind.MISSING, Kind.NO_LONGER_RUNNING) for change in changes)
    reasons = {
        "was interrupted": after.interrupted,
        f"has {plural(len(after.problems), 'problem')}": bool(after.problems),
        f"did not run {plural(outcomes[Outcome.NOT_RUN], 'cell')}": bool(outcomes[Outcome.NOT_RUN]),
        "left checks out with -k": _narrowed(before, after) and left_out,
        "has numbers that cannot be compared": any(change.kind == Kind.NOT_COMPARABLE for change in changes),
        "could not be held to --max-slowdown": any(change.doubt for change in changes),
        "has no cell that ran": not any(map(_ran, after.cells)),
    }
    return [reason for reason, holds in reasons.items() if holds]


def _narrowed(before: Record, after: Record) -> bool:
    return bool(after.keyword) and after.keyword != before.keyword


def _ran(cell: CellResult) -> bool:
    return cell.outcome in WENT_WRONG | PASSING | {Outcome.KNOWN_ISSUE}


def _of_cell(old: CellResult | None, new: CellResult | None, *, narrowed: bool) -> Iterator[Change]:
    if old and (new is None or not _ran(new)):
        proved = old.outcome in PASSING or any(check.outcome == "passed" for check in old.checks)
        if new is None:
            yield Change(kind=Kind.MISSING, cell=old.id, detail=f"was {old.outcome}", regression=proved)
        elif _ran(old):
            detail = f"was {old.outcome}, now {new.outcome}: {first_line(new.reason)}"
            yield Change(kind=Kind.NO_LONGER_RUNNING, cell=old.id, detail=detail, regression=proved)
        return
    assert new is not None
    was = old.outcome if old else "absent"
    if new.outcome in WENT_WRONG and was not in WENT_WRONG:
        for failure in failures(new):
            yield Change(
                kind=Kind.NEWLY_FAILING,
                cell=new.id,
                check=label(failure.check) if failure.check else "",
                detail=f"was {was}, now {new.outcome}: {first_line(failure.message)}",
                regression=True,
                again=failure.again,
            )
    elif old is None or not _ran(old):
        yield Change(kind=Kind.NEW, cell=new.id, detail=f"was {was}, now {new.outcome}")
    else:
        yield from _of_cell_that_ran_twice(old, new, narrowed=narrowed)


def _of_cell_that_ran_twice(old: CellResult, new: CellResult, *, narrowed: bool) -> Iterator[Change]:
    detail = f"was {old.outcome}, now {new.outcome}"
    why = f"{detail}: {first_line(new.reason)}"
    changes = list(_of_checks(old, new))
    if new.outcome == Outcome.FLAKY and old.outcome != Outcome.FLAKY:
        yield Change(kind=Kind.NEWLY_FLAKY, cell=new.id, detail=why)
        changes = [change for change in changes if change.kind != Kind.FIXED]
    elif new.outcome in PASSING and old.outcome not in PASSING:
        if _failures_passed(old, new, narrowed=narrowed):
            yield Change(kind=Kind.FIXED, cell=new.id, detail=detail)
            changes = [change for change in changes if change.kind != Kind.FIXED]
        else:
            yield Change(kind=Kind.NO_LONGER_RUNNING, cell=new.id, detail=f"{detail} without what went wrong before")
    elif old.outcome not in PASSING:
        yield Change(kind=Kind.STILL_FAILING, cell=new.id, detail=why)
    elif new.outcome == Outcome.KNOWN_ISSUE and not any(change.kind == Kind.NEWLY_FAILING for change in changes):
        yield Change(kind=Kind.NEWLY_FAILING, cell=new.id, detail=why, regression=True, again=new.again)
    yield from changes


def _failures_passed(old: CellResult, new: CellResult, *, narrowed: bool) -> bool:
    """Whether all that went wrong in `old` ran again and passed. A crash names no check, so -k may have avoided it."""
    passed = {label(check) for check in new.checks if check.outcome == "passed"}
    failed = [check for check in old.checks if check.outcome in CHECK_WENT_WRONG]
    if narrowed and (not failed or old.outcome in (Outcome.CRASHED, Outcome.TIMED_OUT)):
        return False
    return all(label(check) in passed or label_of_test(check) in passed for check in failed)


def _of_checks(before: CellResult, after: CellResult) -> Iterator[Change]:
    old, new = _by_name(before), _by_name(after)
    for key in new | old:
        now = new.get(key)
        if now is None and old[key].outcome in CHECK_WENT_WRONG:
            # A subtest or a teardown is a check of its own only while it fails.
            test = new.get((label_of_test(old[key]), 1))
            now = test if test and test.outcome == "passed" and label(test) != key[0] else None
        if found := _of_check(old.get(key), now):
            kind, detail, regression = found
            command = again(after, new.get(key)) if kind == Kind.NEWLY_FAILING else None
            yield Change(kind=kind, cell=after.id, check=key[0], detail=detail, regression=regression, again=command)


def _by_name(cell: CellResult) -> dict[tuple[str, int], Check]:
    """Other tools may give two test cases one name."""
    uses: Counter[str] = Counter()
    found = {}
    for check in cell.checks:
        uses[name := label(check)] += 1
        found[name, uses[name]] = check
    return found


def _of_check(old: Check | None, new: Check | None) -> tuple[Kind, str, bool] | None:
    was = old.outcome if old else "absent"
    if new is None:
        return Kind.MISSING, f"was {was}", was == "passed"
    detail = f"was {was}, now {new.outcome}: {first_line(new.message)}".removesuffix(": ")
    if new.outcome == "skipped":
        return None if was in ("skipped", "absent") else (Kind.NO_LONGER_RUNNING, detail, was == "passed")
    if new.outcome != "passed":
        newly = was == "passed" or (went_wrong(new) and not (old and went_wrong(old)))
        return (Kind.NEWLY_FAILING, detail, True) if newly else None
    if was in ("failed", "error"):
        return Kind.FIXED, detail, False
    if old and old.measure and new.measure and _grew(old.measure, new.measure):
        return Kind.ERROR_GREW, f"{_described(old.measure)}, now {_described(new.measure)}", False
    return None


def _grew(old: Measure, new: Measure) -> bool:
    if old.error is None or new.error is None or new.error <= LEAST_SHARE_OF_LIMIT * new.limit:
        return False
    if old.what == new.what:
        return new.error >= GROWTH * old.error
    # The worst error moved to another tensor or to a loss, whose limit is another.
    return new.error * old.limit >= GROWTH * old.error * new.limit


def _described(measure: Measure) -> str:
    return f"{measure.what} off by {scientific(measure.error)} (limit {scientific(measure.limit)})"
