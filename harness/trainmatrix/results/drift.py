"""Whether a cell's numbers have moved past their noise, between two runs or between the stacks of one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trainmatrix.base.text import scientific
from trainmatrix.results.outcomes import BASELINE_CHECK, judge_cell
from trainmatrix.results.record import CellResult, Check, Fingerprint, Outcome, Tracked
from trainmatrix_kit.wire.fingerprints import unpack
from trainmatrix_kit.wire.names import STACK

# Frameworks cast the first weights and the samples to 16 bits.
_SAME_INPUT = 3e-2


@dataclass(frozen=True, kw_only=True)
class Drift:
    check: str
    detail: str
    #: False if the runs differ in their weights or samples, so that their numbers say nothing about the stack.
    comparable: bool = True


def has_numbers(cell: CellResult) -> bool:
    return any(check.fingerprint or check.tracked for check in cell.checks)


def drifts(before: CellResult, after: CellResult) -> list[Drift]:
    earlier = {(check.classname, check.name): check for check in before.checks}
    found = []
    for check in after.checks:
        if old := earlier.get((check.classname, check.name)):
            of_gradients = old.fingerprint and check.fingerprint and _of_steps(old.fingerprint, check.fingerprint)
            if of_gradients:
                found.append(Drift(check=check.name, detail=of_gradients[0], comparable=of_gradients[1]))
            elif moved := list(_moved(old.tracked, check.tracked)):
                more = f" (and {len(moved) - 1} more)" if len(moved) > 1 else ""
                found.append(Drift(check=check.name, detail=moved[0] + more))
    return found


def _moved(before: dict[str, Tracked], after: dict[str, Tracked]) -> Iterator[str]:
    for name, new in after.items():
        if not (old := before.get(name)) or old.value == new.value:
            continue
        tolerance = max(old.tolerance, new.tolerance)
        if old.value is None or new.value is None or abs(new.value - old.value) > tolerance * abs(old.value):
            was, now = ("not finite" if one.value is None else f"{one.value:.6g}" for one in (old, new))
            yield f"{name} went from {was} to {now} (tolerance {scientific(tolerance)})"


def _apart(one: Sequence[float], other: Sequence[float]) -> bool:
    return len(one) != len(other) or math.dist(one, other) > _SAME_INPUT * math.hypot(*one)


def _of_steps(before: Fingerprint, after: Fingerprint) -> tuple[str, bool] | None:
    """The first step's worst gradient that has drifted, and whether the runs can be compared at all."""
    if changed := sorted(set(before.tensors) ^ set(after.tensors)):
        return f"the runs train different tensors: only one has {changed[0]}", False
    for step, (old, new) in enumerate(zip(before.gradients, after.gradients, strict=False)):
        entries = dict(zip(before.tensors, unpack(old), strict=True))
        wrong = []
        for name, entry in zip(after.tensors, unpack(new), strict=True):
            was = entries[name]
            distance, tolerance = math.dist(was.sketch, entry.sketch), max(was.tolerance, entry.tolerance)
            if not distance <= tolerance:
                wrong.append((distance / tolerance if tolerance else math.inf, name, distance, tolerance, was, entry))
        if not wrong:
            continue
        if _apart(before.start, after.start):
            return "the runs did not start from the same weights", False
        if any(map(_apart, before.samples[: step + 1], after.samples)):
            return f"the runs had not seen the same samples by step {step + 1}", False
        _, name, distance, tolerance, was, entry = max(wrong, key=lambda one: one[0])
        size = was.size or entry.size or 1.0
        detail = (
            f"gradient of {name} in step {step + 1} drifted by {scientific(distance / size)} "
            f"(limit {scientific(tolerance / size)}); {len(wrong)} of {len(entries)} tensors"
        )
        return detail + _factor(was.sketch, entry.sketch, distance), True
    return None


def _factor(old: Sequence[float], new: Sequence[float], distance: float) -> str:
    ratio = sum(a * b for a, b in zip(old, new, strict=True)) / (sum(a * a for a in old) or math.inf)
    explains = ratio and math.dist([ratio * a for a in old], new) < distance / 3
    return f"; it is {ratio:.3g} times what it was" if explains else ""


def against_baseline(cells: Sequence[CellResult], baseline_of: Callable[[str], str | None]) -> list[CellResult]:
    """Gives each cell that has numbers one more check: against the same cell on the baseline's stack."""
    by_id = {cell.id: cell for cell in cells}

    def judged(cell: CellResult) -> CellResult:
        name = cell.name
        baseline = name and baseline_of(name.suite)
        if not baseline or not name or name.axes.get(STACK, baseline) == baseline or not has_numbers(cell):
            return cell
        # In a shard, the check was skipped if another shard had the baseline's cell.
        checks = [check for check in cell.checks if (check.name, check.outcome) != (BASELINE_CHECK, "skipped")]
        if any(check.name == BASELINE_CHECK for check in checks):
            return cell
        checks.append(_check(by_id.get(name.with_axis(STACK, baseline).id), cell, baseline))
        update: dict[str, object] = {"checks": checks}
        changes_it = checks[-1].outcome == "failed" or checks[-1].inconclusive
        if changes_it and cell.outcome in (Outcome.PASSED, Outcome.FLAKY, Outcome.KNOWN_ISSUE, Outcome.SKIPPED):
            update |= judge_cell("finished", "", checks)._asdict()
        return cell.model_copy(update=update)

    return list(map(judged, cells))


def _check(old: CellResult | None, new: CellResult, baseline: str) -> Check:
    if not old or not has_numbers(old):
        return Check(name=BASELINE_CHECK, outcome="skipped", message=f"this run has no numbers of it on {baseline}")
    found = drifts(old, new)
    if moved := [drift.detail for drift in found if drift.comparable]:
        return Check(name=BASELINE_CHECK, outcome="failed", message="\n".join([*moved, f"the baseline is {old.id}"]))
    if found:
        message = f"against {old.id}, {found[0].detail}"
        return Check(name=BASELINE_CHECK, outcome="skipped", message=message, inconclusive=True)
    return Check(name=BASELINE_CHECK, outcome="passed")


def undecided(cells: Sequence[CellResult]) -> list[str]:
    """A problem of the run for each cell that neither passed nor failed, because it could not be compared."""
    return [
        f"{cell.id} could not be judged: {check.message}"
        for cell in cells
        for check in cell.checks
        if check.inconclusive and cell.outcome == Outcome.SKIPPED
    ]
