"""Which cells a run takes: those that its patterns match, and the subsets of --quick and --shard."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from trainmatrix.base.errors import UsageError
from trainmatrix.base.text import nearest, suggest
from trainmatrix.config.rules import PRECISIONS
from trainmatrix.config.suites import MAX_AXES
from trainmatrix_kit.wire.names import AXES, NODES, CellName, CellPattern, glob_matches, precision_name

_Value = tuple[int, str]


def parse_pattern(text: object) -> CellPattern:
    try:
        return CellPattern.parse(text)
    except ValueError as error:
        raise UsageError(str(error)) from error


def names_devices(pattern: CellPattern, cell: CellName) -> bool:
    """Whether the pattern asks for this cell's device count outright, rather than by a wildcard."""
    return not set(dict(pattern.globs)["devices"]) & set("*?") and pattern.matches(cell)


def select(cells: Sequence[CellName], patterns: Sequence[CellPattern]) -> list[CellName]:
    """The cells that any pattern matches, in their own order. Every pattern must match one."""
    for pattern in patterns:
        if not any(pattern.matches(cell) for cell in cells):
            raise UsageError(f"No cell matches {pattern.text!r}. {_why_not(pattern, cells)}")
    return [cell for cell in cells if not patterns or any(pattern.matches(cell) for pattern in patterns)]


def idle_mark(marks: Sequence[Sequence[str]], cells: Sequence[CellName]) -> str | None:
    """Why a test whose `cells` marks have these patterns would silently be dropped from a suite with these cells.

    Beside a pattern that matches, another may name a standard precision or a device count that the suite lacks today.
    """
    common = set(cells)
    for texts in marks:
        patterns = [_on_any_nodes(parse_pattern(text)) for text in texts]
        idle = [pattern for pattern in patterns if not any(map(pattern.matches, cells))]
        for pattern in idle:
            globs = dict(pattern.globs)
            if any(glob_matches(globs["precision"], name) for name in PRECISIONS):
                globs["precision"] = "*"
            if re.search(r"\d", globs["devices"]):
                globs["devices"] = "*"
            wider = CellPattern(pattern.text, tuple(globs.items()))
            if len(idle) == len(patterns) or not any(map(wider.matches, cells)):
                return f"No cell matches {pattern.text!r}. {_why_not(pattern, cells)}"
        common = {cell for cell in common if any(pattern.matches(cell) for pattern in patterns)}
    return None if common else "No cell matches all of its marks. For either of two patterns, give both to one mark."


def _on_any_nodes(pattern: CellPattern) -> CellPattern:
    """It is the run that says on how many nodes, and not the suite."""
    return replace(pattern, globs=tuple(pair for pair in pattern.globs if pair[0] != NODES))


def _why_not(pattern: CellPattern, cells: Sequence[CellName]) -> str:
    globs = dict(pattern.globs)
    for axis, glob in pattern.globs:
        if left := [cell for cell in cells if glob_matches(glob, cell.values.get(axis))]:
            cells = left
            continue
        values = list(dict.fromkeys(cell.values[axis] for cell in cells if axis in cell.values))
        if axis == NODES:
            count = glob if glob.isdecimal() else 2
            return (
                f"Cells span nodes only with --nodes, as in --nodes {count}, which run, check, plan and selftest take."
            )
        if cells and not values:
            axes = [name for cell in cells for name in cell.axes]
            return f"There is no axis {axis!r}. {suggest(axis, axes) if axes else 'These cells have no further axis.'}"
        missing = f"There is no {'device count' if axis == 'devices' else axis} {glob!r}."
        rest = AXES[AXES.index(axis) :] if axis in AXES else ()
        for later in rest[1:]:
            if any(cell.values[later] == (precision_name(glob) if later == "precision" else glob) for cell in cells):
                return f"{missing} Did you mean {_written(globs | dict.fromkeys(rest, '*') | {later: glob})!r}?"
        whole = [_written(globs | {axis: value}) for value in nearest(glob, values)]
        return f"{missing} Did you mean {' or '.join(whole)}?" if whole else f"{missing} {suggest(glob, values)}"
    return "The suites have no cells."


def _written(globs: dict[str, str]) -> str:
    further = "".join(f"+{axis}={glob}" for axis, glob in globs.items() if axis not in AXES)
    return re.sub(r"(/\*)+$", "", "/".join(globs[axis] for axis in AXES)) + further


def covering(cells: Sequence[tuple[CellName, str | None]]) -> set[CellName]:
    """Few cells that show every value of every axis of each suite.

    Each cell comes with the outcome that it has without running, if any. A value is covered by a cell that runs
    wherever there is one, and otherwise by one that says why not.
    """
    suites: dict[str, dict[str | None, list[CellName]]] = defaultdict(lambda: defaultdict(list))
    for cell, outcome in cells:
        suites[cell.suite][outcome].append(cell)
    chosen: set[CellName] = set()
    for by_outcome in suites.values():
        covered: set[_Value] = set()
        for outcome in (None, "skipped", "unsupported"):
            chosen.update(_cover(by_outcome[outcome], covered))
    return chosen


def _values(cell: CellName) -> set[_Value]:
    """The numbers give the values an order."""
    further = cell.with_axis(NODES, None).values.values()
    return {*list(enumerate(further))[1:], (len(AXES) + MAX_AXES + 1, str(cell.nodes))}


def _cover(cells: Sequence[CellName], covered: set[_Value]) -> list[CellName]:
    having: dict[_Value, list[CellName]] = defaultdict(list)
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


def share(cells: Sequence[tuple[CellName, bool]], index: int, count: int) -> set[CellName]:
    """Shard `index` of `count`. Each cell comes with whether any machine could run it.

    Cells go to the shards in turn, so their sizes differ by one at most. The cells' order evens out device counts
    and suites too, and it depends on no machine's hardware or history: every runner must arrive at the same shares.
    """
    ordered = sorted(cells, key=lambda pair: (not pair[1], -pair[0].devices, pair[0]))
    return {cell for cell, _ in ordered[index - 1 :: count]}
