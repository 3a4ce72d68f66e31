"""The jobs that wait for a seat, and the nodes that could still take each."""

import heapq
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from trainmatrix.cluster.seats import Seat, Wish
from trainmatrix.cluster.survey import Node
from trainmatrix.execution.executor import Job

_Kind = tuple[str, int, tuple[Node, ...]]


class Backlog:
    def __init__(self) -> None:
        self._queues: dict[_Kind, list[tuple[float, int, Job]]] = {}
        # Why a node is not to be given a suite's cells.
        self._barred: dict[tuple[Node, str], str] = {}

    def add(self, job: Job, nodes: Sequence[Node]) -> None:
        queue = self._queues.setdefault((job.suite, job.planned.cell.devices, tuple(nodes)), [])
        heapq.heappush(queue, (-job.expected_seconds, job.ticket, job))

    def bar(self, node: Node, suite: str, why: str) -> None:
        self._barred.setdefault((node, suite), why)

    def is_barred(self, node: Node, suite: str) -> bool:
        return (node, suite) in self._barred

    def has(self, suite: str) -> bool:
        return any(kind[0] == suite for kind in self._queues)

    def wishes(self) -> Counter[Wish]:
        """The largest first, and no more of one than could be granted at a stroke."""
        counts: Counter[Wish] = Counter()
        for kind in sorted(self._queues, key=lambda kind: -kind[1]):
            if wish := self._wish(kind):
                counts[wish] = min(counts[wish] + len(self._queues[kind]), len(wish.nodes))
        return counts

    def take(self, seat: Seat, warm: Container[str]) -> Job | None:
        """The longest job that fills this seat, of a suite whose worker is warm there if there is one."""
        kinds = [
            kind
            for kind in self._queues
            if (wish := self._wish(kind)) and wish.devices == seat.devices and seat.node in wish.nodes
        ]
        if not kinds:
            return None
        kind = min(kinds, key=lambda kind: (kind[0] not in warm, len(kind[2]), -kind[1]))
        job = heapq.heappop(self._queues[kind])[2]
        if not self._queues[kind]:
            del self._queues[kind]
        return job

    def stranded(self) -> Iterator[tuple[Job, str]]:
        """Take away the jobs that no node is left for, and say why."""
        for kind in [kind for kind in self._queues if not self._wish(kind)]:
            suite, _, nodes = kind
            why = "; ".join(self._barred[node, suite] for node in nodes[:3])
            yield from ((job, why) for _, _, job in sorted(self._queues.pop(kind)))

    def drop(self, suite: str) -> None:
        self._queues = {kind: queue for kind, queue in self._queues.items() if kind[0] != suite}

    def _wish(self, kind: _Kind) -> Wish | None:
        suite, devices, nodes = kind
        left = tuple(node for node in nodes if not self.is_barred(node, suite))
        # Ranks can share CPUs, so a cell with more of them than any node has CPUs takes the largest node whole.
        return Wish(min(devices, max(node.devices for node in left)), left) if left else None
