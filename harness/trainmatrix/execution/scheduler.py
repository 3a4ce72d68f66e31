"""Which cell starts next. It knows no clock, thread or process, so a simulation can drive it."""

import heapq
from collections import Counter, deque
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from trainmatrix.planning.hardware import Hardware


@dataclass(frozen=True, kw_only=True, slots=True)
class Task:
    ticket: int
    # Tasks of one group become able to start together, as when their suite's worker is ready.
    group: Hashable
    devices: int
    seconds: float = 0.0
    # The UUIDs of the GPUs that the task may use. Empty unless the accelerator is CUDA.
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Placement:
    task: Task
    gpus: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Capacity:
    cells: int
    # Devices in use at once. A cell that needs more than this runs alone.
    devices: int | None = None

    @classmethod
    def of(cls, hardware: Hardware, jobs: int | None) -> "Capacity":
        if jobs:
            return cls(cells=jobs)
        if hardware.accelerator == "cpu":
            # A little more than the cores, since ranks spend part of their time waiting for each other.
            return cls(cells=hardware.cores + 1, devices=hardware.cores + 4)
        return cls(cells=len(hardware.gpus) or 1)


class Pace:
    """How many cells end while a worker imports, which is how early the next worker has to start."""

    def __init__(self) -> None:
        self._longest_import = 0.0
        self._ends: deque[float] = deque()

    def imported_in(self, seconds: float) -> None:
        self._longest_import = max(self._longest_import, seconds)

    def cell_ended(self, now: float) -> None:
        self._ends.append(now)

    def cells_during_an_import(self, now: float) -> int:
        while self._ends and self._ends[0] < now - self._longest_import:
            self._ends.popleft()
        return len(self._ends)


class Leases(Protocol):
    def take(self, choices: Sequence[str], count: int) -> tuple[str, ...] | None:
        """That many of these GPUs, or none at all."""

    def give_back(self, gpus: Sequence[str]) -> None: ...


_Kind = tuple[Hashable, int, tuple[str, ...]]


class Scheduler:
    """Starts the largest cell that fits, and the longest among equals; smaller ones fill what is left."""

    def __init__(self, capacity: Capacity, leases: Leases) -> None:
        self.capacity = capacity
        self._leases = leases
        self._queues: dict[_Kind, list[tuple[float, int, Task]]] = {}
        self._waiting: Counter[Hashable] = Counter()
        self._running: dict[int, Placement] = {}
        self._devices_in_use = 0

    @property
    def running(self) -> int:
        return len(self._running)

    def waiting(self, group: Hashable) -> int:
        return self._waiting[group]

    def add(self, task: Task) -> None:
        queue = self._queues.setdefault((task.group, task.devices, task.gpus), [])
        heapq.heappush(queue, (-task.seconds, task.ticket, task))
        self._waiting[task.group] += 1

    def take(self, ready: Container[Hashable]) -> Placement | None:
        """The next task to start among the groups that are ready, if one fits now."""
        if len(self._running) >= self.capacity.cells:
            return None
        heads = [(queue[0][2], kind) for kind, queue in self._queues.items() if kind[0] in ready]
        for task, kind in sorted(heads, key=lambda head: (-head[0].devices, -head[0].seconds, head[0].ticket)):
            limit = self.capacity.devices
            if limit and self._running and self._devices_in_use + task.devices > limit:
                continue
            gpus = self._leases.take(task.gpus, task.devices) if task.gpus else ()
            if gpus is None:
                continue
            heapq.heappop(self._queues[kind])
            if not self._queues[kind]:
                del self._queues[kind]
            self._waiting[task.group] -= 1
            self._devices_in_use += task.devices
            self._running[task.ticket] = Placement(task, gpus)
            return self._running[task.ticket]
        return None

    def finish(self, ticket: int) -> None:
        placement = self._running.pop(ticket)
        self._devices_in_use -= placement.task.devices
        self._leases.give_back(placement.gpus)

    def drop(self, group: Hashable) -> list[Task]:
        """Remove a group's waiting tasks, and return them."""
        del self._waiting[group]
        kinds = [kind for kind in self._queues if kind[0] == group]
        return [task for kind in kinds for _, _, task in sorted(self._queues.pop(kind))]
