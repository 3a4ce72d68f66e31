"""The parts of a plan that --quick and --shard take."""

from collections import defaultdict
from collections.abc import Sequence

from trainmatrix.cells import Cell

_Value = tuple[int, str]


def covering(cells: Sequence[tuple[Cell, str | None]]) -> set[Cell]:
    """Few cells that show every strategy, precision and device count of each suite.

    Each cell comes with the outcome that it has without running, if any. A value is covered by a cell that runs
    wherever there is one, and otherwise by one that says why not.
    """
    suites: dict[str, dict[str | None, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell, outcome in cells:
        suites[cell.suite][outcome].append(cell)
    chosen: set[Cell] = set()
    for by_outcome in suites.values():
        covered: set[_Value] = set()
        for outcome in (None, "skipped", "unsupported"):
            chosen.update(_cover(by_outcome[outcome], covered))
    return chosen


def _values(cell: Cell) -> set[_Value]:
    return {(axis, cell.parts[axis]) for axis in (1, 2, 3)}


def _cover(cells: Sequence[Cell], covered: set[_Value]) -> list[Cell]:
    having: dict[_Value, list[Cell]] = defaultdict(list)
    for cell in cells:
        for value in _values(cell):
            having[value].append(cell)
    chosen = []
    # The values with the fewest cells go first, since they leave the least choice.
    for value in sorted(having, key=lambda value: (len(having[value]), value)):
        if value not in covered:
            # Two devices are the cheapest cell in which a strategy has anything to distribute.
            best = max(having[value], key=lambda cell: (len(_values(cell) - covered), cell.devices > 1, -cell.devices))
            chosen.append(best)
            covered |= _values(best)
    return chosen


def share(cells: Sequence[tuple[Cell, bool]], index: int, count: int) -> set[Cell]:
    """Shard `index` of `count`. Each cell comes with whether any machine could run it.

    Cells are dealt in turn, so the shards' sizes differ by one at most. The order of dealing evens out device counts
    and suites too, and it depends on no machine's hardware or history: every runner must arrive at the same shares.
    """
    dealt = sorted(cells, key=lambda pair: (not pair[1], -pair[0].devices, pair[0]))
    return {cell for cell, _ in dealt[index - 1 :: count]}
