"""The smallest description of some cells, such as "every bf16 cell with 2 or more devices", that fits no passing cell.

Sets of cells are integers with one bit for each cell. Cells that did not run, or that failed as a known issue, say
nothing for or against a description and are left out.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import and_, or_

from trainmatrix.base.text import plural, some
from trainmatrix.results.outcomes import PASSING
from trainmatrix.results.record import WENT_WRONG, Record

# The axes whose values stand before the word "cell". A further axis follows it, as in "with attention=sdpa".
_LEADING = ("suite", "strategy", "precision")
_HARDWARE = "(hardware)"
_MOST_ALTERNATIVES = 3
_MOST_EXCEPTIONS = 2


@dataclass(frozen=True)
class _Trait:
    kind: str
    words: str
    cells: int
    cost: float = 1.0


@dataclass(frozen=True)
class _Description:
    traits: tuple[_Trait, ...]
    cells: int

    @property
    def cost(self) -> float:
        return sum(trait.cost for trait in self.traits)

    def phrase(self, article: str = "every", noun: str = "cell") -> str:
        kinds = {trait.kind: trait.words for trait in self.traits}
        before = [kinds.pop(axis) for axis in _LEADING if axis in kinds]
        place = [kinds.pop(_HARDWARE)] if _HARDWARE in kinds else []
        having = [kinds[axis] for axis in sorted(kinds, key=lambda axis: axis != "devices")]
        return " ".join([article, *before, noun, *([f"with {some(having, len(having))}"] if having else []), *place])


class Describer:
    def __init__(self, record: Record) -> None:
        self._places: dict[str, int] = {}
        self._axes: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        self._devices: dict[int, int] = defaultdict(int)
        self._hardware: dict[tuple[str, float], int] = defaultdict(int)
        self._passing = 0
        for cell in record.cells:
            if (name := cell.name) is None or cell.outcome not in WENT_WRONG | PASSING:
                continue
            self._places[cell.id] = place = len(self._places)
            bit = 1 << place
            for axis, value in name.values.items():
                # A scan's further axes only tell its cells apart.
                if axis != "devices" and not (record.scan and axis in name.axes):
                    self._axes[axis][value] |= bit
            self._devices[name.devices] |= bit
            # Hardware costs more than an axis: a cell on every GPU of a machine used any one of them by necessity.
            for gpu in cell.gpus:
                self._hardware[f"that used {gpu if gpu.startswith(('GPU', 'MIG')) else 'GPU ' + gpu}", 1.4] |= bit
            for node in cell.nodes or filter(None, [cell.node]):
                self._hardware[f"that ran on {node}", 1.3] |= bit
            if cell.outcome in PASSING:
                self._passing |= bit
        self._all = (1 << len(self._places)) - 1

    def describe(self, names: Sequence[str], parts: int = 3) -> str | None:
        """Returns None if listing the cells is as brief, or if no union of `parts` descriptions fits."""
        if not all(name in self._places for name in names):
            return None
        group = reduce(or_, (1 << self._places[name] for name in names))
        found = self._whole(group) or self._in_parts(group, parts)
        if not found and parts > 1:
            return self._with_exceptions(group)
        if not found or (len(names) == 1 and found[0].cost >= 2) or 1 < len(names) <= len(found):
            return None
        if len(found) == 1 and [trait.kind for trait in found[0].traits] == [_HARDWARE]:
            return f"only cells {found[0].traits[0].words}"
        return ", and ".join(each.phrase() for each in found)

    def _whole(self, group: int) -> list[_Description]:
        # A description that takes in cells which failed in another way would blame this cause for them.
        def merit(description: _Description) -> tuple[int, float]:
            return (description.cells & ~group).bit_count(), description.cost

        best = min(self._fitting(group, lone=group.bit_count() == 1), key=merit, default=None)
        return [best] if best else []

    def _in_parts(self, group: int, parts: int) -> list[_Description]:
        found: list[_Description] = []
        while group and len(found) < parts:
            fitting = self._fitting(group & -group, lone=False)
            best = min(fitting, key=lambda each: (-(each.cells & group).bit_count(), each.cost), default=None)
            if best is None:
                break
            found.append(best)
            group &= ~best.cells
        return [] if group else found

    def _with_exceptions(self, group: int) -> str | None:
        """A description that also fits one or two passing cells, which it names as exceptions."""
        escaped = min(_MOST_EXCEPTIONS, group.bit_count() // 4)
        fitting = self._fitting(group, lone=False, exceptions=escaped)
        best = min(fitting, key=lambda each: ((each.cells & ~group).bit_count(), each.cost), default=None)
        if best is None:
            return None
        passed = best.cells & self._passing
        names = [name for name, place in self._places.items() if passed >> place & 1]
        return f"{best.phrase('the', 'cells')} other than {some(names)}"

    def _fitting(self, group: int, *, lone: bool, exceptions: int = 0) -> Iterator[_Description]:
        """Every description that holds for all of the group and for no passing cell. One cell blames no hardware."""
        choices = [self._axis_traits(axis, group) for axis in self._axes]
        choices += [self._device_traits(group), [] if lone else self._hardware_traits(group)]
        for choice in product(*([None, *traits] for traits in choices)):
            traits = tuple(trait for trait in choice if trait)
            cells = reduce(and_, (trait.cells for trait in traits), self._all)
            if (cells & self._passing).bit_count() <= exceptions:
                yield _Description(traits, cells)

    def _axis_traits(self, axis: str, group: int) -> list[_Trait]:
        values = {value: cells for value, cells in self._axes[axis].items() if cells & group}
        cells = reduce(or_, values.values(), 0)
        # The cells of another suite may lack a further axis.
        if len(values) > _MOST_ALTERNATIVES or group & ~cells:
            return []
        words = ("" if axis in _LEADING else f"{axis}=") + " or ".join(values)
        return [_Trait(axis, words, cells, 1 + 0.75 * (len(values) - 1))]

    def _device_traits(self, group: int) -> list[_Trait]:
        used = sorted(count for count, cells in self._devices.items() if cells & group)
        least, most = used[0], used[-1]

        def trait(words: str, counts: Sequence[int], cost: float) -> _Trait:
            return _Trait("devices", words, reduce(or_, (self._devices[count] for count in counts)), cost)

        traits = [
            trait(f"{least} or more devices", [count for count in self._devices if count >= least], 1.1),
            trait(f"at most {plural(most, 'device')}", [count for count in self._devices if count <= most], 1.2),
        ]
        if len(used) <= _MOST_ALTERNATIVES:
            words = " or ".join([*map(str, used[:-1]), plural(most, "device")])
            traits.append(trait(words, used, 1 + 0.75 * (len(used) - 1)))
        return traits

    def _hardware_traits(self, group: int) -> list[_Trait]:
        return [
            _Trait(_HARDWARE, words, cells, cost)
            for (words, cost), cells in self._hardware.items()
            if not group & ~cells
        ]
