"""Failures grouped by cause, each with what its cells have in common."""

import re
from collections import defaultdict
from dataclasses import dataclass

from trainmatrix.analysis.descriptions import Describer
from trainmatrix.base.text import first_line, plural, some
from trainmatrix.results.outcomes import BASELINE_CHECK, PASSING, SPEED_CHECK, Failure, failures, label_of_test
from trainmatrix.results.record import WENT_WRONG, CellResult, Outcome, Record
from trainmatrix_kit.wire.names import STACK

MOST_CAUSES = 20

# What differs from cell to cell in one and the same error: any word with a digit, a dot or a slash inside.
_PARTICULARS = re.compile(r"[\w./+-]*(?:\d|\w[./]\w)[\w./+-]*")
_RANKS = re.compile(r"\b(?:on )?(?:every rank|ranks? \d+(?:, \d+)*(?: and \d+(?: more)?)?(?: on [\w.-]+)?):? ?")
_TRAITS = re.compile(r"(?:fails|raises) only with .*?: ")


@dataclass(frozen=True, kw_only=True)
class Cause:
    example: Failure
    cells: list[str]
    description: str | None
    # The one stack that has it, where the same cells ran on another too.
    stack: str | None = None

    @property
    def where(self) -> str:
        only = f"only on stack {self.stack}, " if self.stack else ""
        if self.description is None:
            return only + some([cell.replace(f"+{STACK}={self.stack}", "") for cell in self.cells])
        return f"{only}{self.description} ({plural(len(self.cells), 'cell')})"

    @property
    def what(self) -> str:
        example = self.example
        others = len({label_of_test(one.check) for one in failures(example.cell) if one.check}) - 1
        more = f" and {others} more" if others > 0 else ""
        subject = f"{first_line(example.check.name)}{more} failed" if example.check else str(example.cell.outcome)
        message = first_line(example.message)
        return f"{subject}{', e.g.' if len(self.cells) > 1 else ':'} {message}" if message else subject


@dataclass(frozen=True, kw_only=True)
class Attribution:
    overall: str | None
    """What all failures share, where they have several causes and yet one description."""
    causes: list[Cause]
    left_out: int
    cells_left_out: list[str]


def attribute(record: Record) -> Attribution:
    groups: dict[tuple[str, ...], list[Failure]] = defaultdict(list)
    for cell in record.cells:
        if cell.outcome in WENT_WRONG:
            first = failures(cell)[0]
            groups[_signature(first)].append(first)
    if not groups:
        return Attribution(overall=None, causes=[], left_out=0, cells_left_out=[])
    describer = Describer(record)
    by_id: dict[str, list[CellResult]] = defaultdict(list)
    for cell in record.cells:
        by_id[_without_stack(cell)].append(cell)
    causes = []
    by_size = sorted(groups.values(), key=len, reverse=True)
    for group in by_size[:MOST_CAUSES]:
        cells = [failure.cell.id for failure in group]
        if stack := _only_stack(group, by_id):
            own = [cell for cell in record.cells if cell.axes.get(STACK) == stack]
            description = Describer(record.model_copy(update={"cells": own})).describe(cells) if cells[1:] else None
        else:
            description = describer.describe(cells)
        causes.append(Cause(example=group[0], cells=cells, description=description, stack=stack))
    wrong = [failure.cell.id for group in groups.values() for failure in group]
    shared = describer.describe(wrong, parts=1) if len(groups) > 1 else None
    overall = shared and f"{shared} ({plural(len(wrong), 'cell')}), in {len(groups):,} ways"
    rare = [failure.cell.id for group in by_size[MOST_CAUSES:] for failure in group]
    return Attribution(overall=overall, causes=causes, left_out=len(groups) - len(causes), cells_left_out=rare)


def _without_stack(cell: CellResult) -> str:
    return name.with_axis(STACK, None).id if STACK in cell.axes and (name := cell.name) else cell.id


def _only_stack(group: list[Failure], twins: dict[str, list[CellResult]]) -> str | None:
    """The stack of all these failures, if another stack has passed what failed in each of them."""

    def passes(twin: CellResult, failure: Failure) -> bool:
        if not failure.check or failure.check.name in (BASELINE_CHECK, SPEED_CHECK):
            return twin.outcome in PASSING | {Outcome.KNOWN_ISSUE}
        name = failure.check.part_of or failure.check.name
        return any(check.name == name and check.outcome == "passed" for check in twin.checks)

    stacks = {failure.cell.axes.get(STACK) for failure in group}
    cleared = all(any(passes(twin, each) for twin in twins[_without_stack(each.cell)]) for each in group)
    return stacks.pop() if len(stacks) == 1 and cleared else None


def _signature(failure: Failure) -> tuple[str, ...]:
    check = failure.check
    # Which ranks failed differs between cells too, and a cell of one rank names none.
    line = _RANKS.sub("", first_line(failure.message, 1000))
    # A number in a trait's name, as in "FSDP 1", tells faults apart.
    traits = found[0] if (found := _TRAITS.match(line)) else ""
    message = _PARTICULARS.sub("#", line.removeprefix(traits))[:200]
    if check is None:
        return failure.cell.outcome, traits, message
    measure = check.measure
    past_limit = measure is not None and (measure.error is None or measure.error > measure.limit)
    # One wrong computation shows in a different tensor or loss in each cell.
    return check.name.partition("[")[0], traits, "" if past_limit else message
