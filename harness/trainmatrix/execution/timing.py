"""The launches that are made only to time a cell, once all cells have run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trainmatrix.execution import verdicts
from trainmatrix.planning.plan import Plan, PlannedCell
from trainmatrix.results.outcomes import PASSING
from trainmatrix.results.record import CellResult, Outcome, Speed
from trainmatrix_kit.wire import protocol
from trainmatrix_kit.wire.names import STACK, CellName


@dataclass
class _Timeable:
    # Selects the checks that measured something. It goes by parts of names, so the others are also named.
    keyword: str
    others: tuple[str, ...]
    launches: int
    attempts: int


class Timing:
    def __init__(self, plan: Plan, launches: int, keyword: str | None) -> None:
        """`keyword` is the run's -k."""
        self._plan, self.launches, self._keyword = plan, launches, keyword
        self._cells: dict[str, _Timeable] = {}

    def note(self, result: CellResult) -> None:
        """Only what computed the right thing is timed."""
        measuring = [check for check in result.checks if check.speed and check.outcome == "passed"]
        if self.launches and measuring and result.outcome in {*PASSING, Outcome.KNOWN_ISSUE}:
            names = dict.fromkeys(check.name.partition("[")[0].rpartition("::")[2] for check in measuring)
            keyword = " and ".join(f"({each})" for each in (self._keyword, " or ".join(names)) if each)
            others = tuple(check.name for check in result.checks if check not in measuring)
            self._cells[result.id] = _Timeable(keyword, others, len(result.timings), len(result.earlier) + 1)

    def stop(self, cell: str) -> int:
        """Time it no more. Returns how many attempts it has had."""
        return self._cells.pop(cell).attempts

    def upcoming(self) -> Iterator[tuple[PlannedCell, int]]:
        """Each launch with its number. A cell's stacks take turns, A B B A, so that drift meets them alike."""
        twins: dict[CellName, list[PlannedCell]] = defaultdict(list)
        for planned in self._plan.cells:
            twins[planned.cell.with_axis(STACK, None)].append(planned)
        for stacks in twins.values():
            for launch in range(self.launches):
                for planned in reversed(stacks) if launch % 2 else stacks:
                    if (cell := self._cells.get(planned.id)) and cell.launches <= launch:
                        skips = (*planned.skips, (cell.others, "it measures nothing"))
                        yield replace(planned, keyword=cell.keyword, skips=skips), launch + 1


def speeds_of(messages: Sequence[protocol.AboutCell], ranks: int) -> dict[str, Speed]:
    checks = (verdicts.merge_ranks(one["name"], one["reports"], ranks) for one in messages if one["kind"] == "check")
    return {name: speed for check in checks for name, speed in check.speed.items()}
