"""What changed from a run's first stack to each of its others."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from trainmatrix.analysis.compare import Change, Kind, compare, speed_as_changes
from trainmatrix.analysis.stacks import Difference, differences
from trainmatrix.base.text import first_line, plural, some
from trainmatrix.results.outcomes import BASELINE_CHECK, SPEED_CHECK
from trainmatrix.results.record import Record, StackRecord
from trainmatrix_kit.wire.names import STACK

# These differ between any two stacks, or repeat what the packages say.
_UNTOLD = ("environment", "image", "added", "test sources")


@dataclass(frozen=True, kw_only=True)
class Upgrade:
    name: str
    baseline: str
    # The packages that no rank imported come last.
    differences: list[Difference]
    changes: list[Change]
    speed: list[Change]
    # Whether any of its cells ran, so that its packages are known.
    started: bool

    @property
    def title(self) -> str:
        return f"Stack {self.name} against {self.baseline}"

    def lines(self, most: int) -> list[str]:
        if not self.started:
            return ["no cell ran on one of the two"]
        moved = [f"{each.what} {each.before or 'absent'} -> {each.after or 'absent'}" for each in self.differences]
        found = [
            f"{change.kind.lower()}: {f'{change.cell} {change.check}'.strip()}: {first_line(change.detail)}"
            for change in self.changes[:most]
        ]
        speed = [f"{change.kind.lower()}: {change}" for change in self.speed[:most]]
        speed += [f"and {len(self.speed) - most:,} more about speed"] if self.speed[most:] else []
        rest = [f"and {plural(len(self.changes) - most, 'more change')}"] if self.changes[most:] else []
        return [some(moved, most) or "the same packages", *(found or ["no cell ended otherwise"]), *rest, *speed]


def upgrades(record: Record) -> list[Upgrade]:
    pairs: dict[tuple[str, str], set[str]] = defaultdict(set)
    present = dict.fromkeys(
        (name.suite, cell.axes[STACK]) for cell in record.cells if STACK in cell.axes and (name := cell.name)
    )
    for suite, stack in present:
        if (baseline := record.baseline_of(suite)) and baseline != stack and (suite, baseline) in present:
            pairs[baseline, stack].add(suite)
    found = []
    for (baseline, stack), suites in pairs.items():
        before, after = _part(record, baseline, suites), _part(record, stack, suites)
        both = {cell.id for cell in before.cells} & {cell.id for cell in after.cells}
        imported = {name for part in (before, after) for each in part.stack.suites.values() for name in each.imported}
        moved = [each for each in differences(before, after) if each.package or each.what not in _UNTOLD]
        changes = [
            change
            for change in compare(before, after)
            if change.cell in both
            and change.check not in (BASELINE_CHECK, SPEED_CHECK)
            and change.kind not in (Kind.STILL_FAILING, Kind.RECORDED)
        ]
        speed = speed_as_changes({cell.id: cell.speed for cell in after.cells}, bounded=False)
        found.append(
            Upgrade(
                name=stack,
                baseline=baseline,
                differences=sorted(moved, key=lambda each: each.package and each.what not in imported),
                changes=sorted(changes, key=lambda change: not change.regression),
                speed=sorted(speed, key=lambda change: list(Kind).index(change.kind)),
                started=bool(before.stack.suites.keys() & after.stack.suites.keys()),
            )
        )
    return found


def _part(record: Record, stack: str, suites: Collection[str]) -> Record:
    """The record of one stack, as if it had been run alone and had no name."""
    cells = [
        cell.model_copy(update={"id": name.with_axis(STACK, None).id})
        for cell in record.cells
        if cell.axes.get(STACK) == stack and (name := cell.name) and name.suite in suites
    ]
    stacks = {suite: record.stack.suites.get(f"{suite}+{STACK}={stack}") for suite in suites}
    seen = StackRecord(suites={suite: found for suite, found in stacks.items() if found and found.python})
    return record.model_copy(update={"cells": cells, "stack": seen})
