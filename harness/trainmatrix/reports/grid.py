"""Cells laid out as the matrix: a grid for each suite, strategy by precision and device count."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from trainmatrix.record import CellResult

_PRECISIONS = {name: place for place, name in enumerate(["fp64", "fp32", "tf32", "bf16", "fp16", "fp8"])}


class Point(NamedTuple):
    suite: str
    strategy: str
    precision: str
    devices: int


def point(name: str) -> Point | None:
    """Where a cell stands in the matrix. A suite merged from another tool stands nowhere."""
    parts = name.split("/")
    if len(parts) != 4 or not all(parts) or not (parts[3].isascii() and parts[3].isdigit()) or len(parts[3]) > 6:
        return None
    return None if parts[3].startswith("0") else Point(parts[0], parts[1], parts[2], int(parts[3]))


@dataclass(frozen=True, kw_only=True)
class Grid:
    suite: str
    columns: list[tuple[str, int]]
    rows: dict[str, dict[tuple[str, int], CellResult]]


def grids(cells: Iterable[CellResult]) -> list[Grid]:
    suites: dict[str, dict[str, dict[tuple[str, int], CellResult]]] = defaultdict(lambda: defaultdict(dict))
    for cell in cells:
        if at := point(cell.id):
            suites[at.suite][at.strategy][at.precision, at.devices] = cell
    return [
        Grid(suite=suite, rows=dict(rows), columns=_in_order(column for row in rows.values() for column in row))
        for suite, rows in suites.items()
    ]


def off_grid(cells: Iterable[CellResult]) -> list[CellResult]:
    return [cell for cell in cells if point(cell.id) is None]


def _in_order(columns: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    return sorted(set(columns), key=lambda column: (_PRECISIONS.get(column[0], len(_PRECISIONS)), column))
