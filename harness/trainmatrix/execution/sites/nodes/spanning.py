"""One attempt at a cell that spans nodes: it starts the parts together, and makes one end of theirs."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainmatrix.execution.executor import Assignment, Lost, Started, WorkerMessage
from trainmatrix.execution.sites.nodes.cluster import Node, Reservation
from trainmatrix.execution.sites.nodes.messages import Order
from trainmatrix_kit.wire import protocol


class SpanningCell:
    def __init__(self, assignment: Assignment, reservation: Reservation, shared: Path | None) -> None:
        self.assignment, self.reservation, self.nodes = assignment, reservation, list(reservation.gpus)
        self.began = False
        self._ports: dict[Node, int] = {}
        self._ends: dict[Node, protocol.Done | Lost | None] = {}
        # What went wrong first, and what became of the nodes that were lost, which explains all else.
        self._cause: Lost | None = None
        self._losses: list[str] = []
        token = secrets.token_hex(16)
        folder = str(shared / f"trainmatrix-{secrets.token_hex(6)}") if shared else None
        for number, (node, gpus) in enumerate(reservation.gpus.items()):
            part = protocol.Part(node=number, nodes=len(self.nodes), token=token, shared=folder)
            node.connection.send(replace(assignment, gpus=gpus, part=part))

    @property
    def ended(self) -> bool:
        return len(self._ends) == len(self.nodes)

    def receive(self, node: Node, message: WorkerMessage | Lost) -> Iterator[Started | WorkerMessage]:
        """Yields what the run is to learn of it."""
        if isinstance(message, Lost):
            self._end(node, message, replace(message, reason=f"on node {node.name}, {message.reason}"))
        elif (sent := message.message)["kind"] == "waiting":
            self._ports[node] = sent["port"]
            if len(self._ports) == len(self.nodes) and not self._ends:
                yield self._begin()
        elif sent["kind"] == "done":
            self._end(node, sent, self._lost(sent["reason"]) if sent["status"] == "crashed" else None)
        elif self.began:
            yield message

    def lose(self, node: Node, why: str) -> None:
        if node in self.nodes and node not in self._ends:
            self._losses.append(why)
            self._end(node, None, self._lost(why))

    def result(self) -> WorkerMessage | Lost | None:
        """Once it has ended. None if a node was lost before it began, so that it can go elsewhere."""
        if self._losses and not self.began:
            return None
        first = self._ends[self.nodes[0]]
        cause = self._lost(f"while it ran, {'; '.join(self._losses)}") if self._losses else self._cause
        if first is None or isinstance(first, Lost) or not self.began:
            return cause or self._lost("a part of it ended before all had started")
        if cause and (first["status"] == "crashed" or (first["status"] == "timed-out" and self._losses)):
            return WorkerMessage({**first, "status": cause.status, "reason": cause.reason})
        return WorkerMessage(first)

    def _lost(self, reason: str) -> Lost:
        return Lost(ticket=self.assignment.ticket, status="crashed", reason=reason)

    def _begin(self) -> Started:
        self.began, first, names = True, self.nodes[0], [node.name for node in self.nodes]
        ticket = self.assignment.ticket
        self._order(protocol.Go(kind="go", ticket=ticket, names=names, address=first.address, port=self._ports[first]))
        return Started(ticket, first.name, sum(self.reservation.gpus.values(), ()), nodes=tuple(names))

    def _end(self, node: Node, end: protocol.Done | Lost | None, cause: Lost | None) -> None:
        self._ends[node] = end
        if cause and not self._cause:
            self._cause = cause
            self._order(protocol.Cancel(kind="cancel", ticket=self.assignment.ticket, reason=cause.reason))

    def _order(self, order: protocol.Go | protocol.Cancel) -> None:
        for node in self.nodes:
            if node not in self._ends:
                node.connection.send(Order(self.assignment.build, order))
