"""How long a run still needs. It knows no clock, so a stored journal can drive it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainmatrix_kit.wire.names import CellName

# With no earlier run, this many cells must have ended before they say anything about the others.
_LEAST_CELLS = 3
# At first cells start only as their workers become ready, which does not show how many run side by side.
_LEAST_SECONDS = 30.0


class _Kind(NamedTuple):
    """Cells that are expected to go at the same pace."""

    # Whether an earlier run says how long they take.
    known: bool
    build: str
    devices: int


class _Cell(NamedTuple):
    kind: _Kind
    # Its seconds in an earlier run, or else 1. Its pace times this is how long it takes in this run.
    size: float


@dataclass
class _Total:
    cells: int = 0
    size: float = 0.0
    seconds: float = 0.0

    def add(self, cells: int, size: float, seconds: float = 0.0) -> None:
        self.cells, self.size, self.seconds = self.cells + cells, self.size + size, self.seconds + seconds

    def pace(self, otherwise: float) -> float:
        """`otherwise` counts as one more cell, so that the first to end does not decide alone."""
        return (self.cells * self.seconds / self.size + otherwise) / (self.cells + 1) if self.size else otherwise


class Forecast:
    """Expects a cell to take as long as before, at this run's pace, or else as long as the most similar ones took."""

    def __init__(self, cells: Iterable[CellName], earlier: Mapping[str, float]) -> None:
        self._cells: dict[str, _Cell] = {}
        self._waiting: dict[_Kind, _Total] = defaultdict(_Total)
        kinds: dict[_Kind, _Kind] = {}
        for name in cells:
            known = earlier.get(name.id, 0.0) > 0
            kind = _Kind(known, name.build, name.devices)
            self._cells[name.id] = cell = _Cell(kinds.setdefault(kind, kind), earlier[name.id] if known else 1.0)
            self._waiting[kind].add(1, cell.size)
        sizes = [cell.size for cell in self._cells.values() if cell.kind.known]
        self._usual_size = sum(sizes) / len(sizes) if sizes else None
        # By a kind, and by its first field and its first two.
        self._ended: dict[tuple[object, ...], _Total] = defaultdict(_Total)
        self._running: dict[str, float] = {}
        self._began: float | None = None
        self._device_seconds = 0.0
        self._most_at_once = 0

    def start(self, name: str, now: float) -> None:
        if cell := self._cells.get(name):
            self.end(name, now, final=False)
            self._waiting[cell.kind].add(-1, -cell.size)
            self._running[name] = now
            self._began = now if self._began is None else self._began
            self._most_at_once = max(self._most_at_once, len(self._running))

    def end(self, name: str, now: float, *, final: bool = True) -> None:
        """A cell whose attempt is not its final one waits again."""
        if name not in self._running:
            return
        cell, seconds = self._cells[name], now - self._running.pop(name)
        self._device_seconds += seconds * cell.kind.devices
        if not final:
            return self._waiting[cell.kind].add(1, cell.size)
        del self._cells[name]
        for fields in (1, 2, 3):
            self._ended[cell.kind[:fields]].add(1, cell.size, seconds)

    def drop(self, build: str) -> None:
        """Its cells will not run."""
        self._cells = {name: cell for name, cell in self._cells.items() if cell.kind.build != build}
        self._running = {name: began for name, began in self._running.items() if name in self._cells}
        for kind in [kind for kind in self._waiting if kind.build == build]:
            del self._waiting[kind]

    def seconds_left(self, now: float) -> float | None:
        """None while there is nothing to base it on, and once no cell is left."""
        if self._began is None or not self._cells or not (paces := self._overall_paces(now)):
            return None
        # Each entry is a number of devices, and for how many seconds cells will still use that many.
        work, longest, spent = [], 0.0, self._device_seconds
        for kind, waiting in self._waiting.items():
            if waiting.cells:
                work.append((kind.devices, seconds := waiting.size * self._pace(kind, paces)))
                longest = max(longest, seconds / waiting.cells)
        for name, began in self._running.items():
            (kind, size), so_far = self._cells[name], now - began
            # A cell that is overdue is not about to end: the longer it has run, the longer it is likely to go on.
            work.append((kind.devices, seconds := max(size * self._pace(kind, paces) - so_far, so_far / 4)))
            longest, spent = max(longest, seconds), spent + so_far * kind.devices
        if spent <= 0 or now - self._began < _LEAST_SECONDS:
            return None
        devices_in_use = spent / (now - self._began)
        by_devices = sum(devices * seconds for devices, seconds in work) / devices_in_use
        return max(by_devices, sum(seconds for _, seconds in work) / self._most_at_once, longest)

    def _overall_paces(self, now: float) -> dict[bool, float]:
        """Of the cells that an earlier run knows, and of the others."""
        known, new = self._ended[True,].pace(1.0), self._ended[False,]
        # Short cells end first, so those that ended would give too short a time without the ones that still run.
        so_far = sum(now - began for name, began in self._running.items() if not self._cells[name].kind.known)
        new = replace(new, seconds=new.seconds + so_far)
        if self._usual_size is not None:
            return {True: known, False: new.pace(known * self._usual_size)}
        return {False: new.seconds / new.size} if new.cells >= _LEAST_CELLS else {}

    def _pace(self, kind: _Kind, overall: Mapping[bool, float]) -> float:
        return self._ended[kind].pace(self._ended[kind[:2]].pace(overall[kind.known]))
