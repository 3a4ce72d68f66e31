"""The cells that wait for devices, and the nodes that each may go to."""

import heapq
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from trainmatrix.execution.executor import Assignment
from trainmatrix.execution.sites.nodes.cluster import Demand, Node, Reservation


class _Kind(NamedTuple):
    build: str
    # On each of `spread` nodes.
    devices: int
    spread: int
    nodes: tuple[Node, ...]


class Backlog:
    def __init__(self) -> None:
        self._queues: dict[_Kind, list[tuple[float, int, Assignment]]] = {}
        # Why a node is not to be given the cells of a build.
        self._barred: dict[tuple[Node, str], str] = {}

    def add(self, assignment: Assignment, nodes: Sequence[Node]) -> None:
        planned = assignment.planned
        queue = self._queues.setdefault(_Kind(assignment.build, planned.per_node, planned.cell.nodes, tuple(nodes)), [])
        heapq.heappush(queue, (-assignment.expected_seconds, assignment.ticket, assignment))

    def bar(self, node: Node, build: str, why: str) -> None:
        self._barred.setdefault((node, build), why)

    def is_barred(self, node: Node, build: str) -> bool:
        return (node, build) in self._barred

    def has(self, build: str) -> bool:
        return any(kind.build == build for kind in self._queues)

    def demands(self) -> Counter[Demand]:
        """The demands of the waiting cells, largest first, each no more often than could be granted at once."""
        counts: Counter[Demand] = Counter()
        for kind in sorted(self._queues, key=lambda kind: -kind.devices * kind.spread):
            if demand := self._demand(kind):
                counts[demand] = min(counts[demand] + len(self._queues[kind]), len(demand.nodes) // demand.spread)
        return counts

    def take(self, reservation: Reservation, warm: Container[str]) -> Assignment | None:
        """The longest cell that fills this reservation, of a build whose worker is warm there if there is one."""
        kinds = [
            kind
            for kind in self._queues
            if (demand := self._demand(kind))
            and (demand.devices, demand.spread) == (reservation.devices, len(reservation.gpus))
            and all(node in demand.nodes for node in reservation.gpus)
        ]
        if not kinds:
            return None
        kind = min(kinds, key=lambda kind: (kind.build not in warm, len(kind.nodes), -kind.devices))
        assignment = heapq.heappop(self._queues[kind])[2]
        if not self._queues[kind]:
            del self._queues[kind]
        return assignment

    def stranded(self) -> Iterator[tuple[Assignment, list[str]]]:
        """Remove the cells for which too few nodes remain, and yield each with what became of the others."""
        for kind in [kind for kind in self._queues if not self._demand(kind)]:
            reasons = [self._barred[node, kind.build] for node in kind.nodes if self.is_barred(node, kind.build)]
            yield from ((assignment, reasons) for _, _, assignment in sorted(self._queues.pop(kind)))

    def drop(self, build: str) -> None:
        self._queues = {kind: queue for kind, queue in self._queues.items() if kind.build != build}

    def _demand(self, kind: _Kind) -> Demand | None:
        left = [node for node in kind.nodes if not self.is_barred(node, kind.build)]
        if len(left) < kind.spread:
            return None
        # Ranks can share CPUs, so a cell with more of them than the nodes have CPUs takes the largest nodes whole.
        devices = min(kind.devices, sorted(node.devices for node in left)[-kind.spread])
        return Demand(devices, tuple(node for node in left if node.devices >= devices), kind.spread)
