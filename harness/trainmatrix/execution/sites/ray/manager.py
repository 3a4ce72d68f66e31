"""Reserving devices through Ray, which keeps cells and other jobs apart. Several nodes are one placement group."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from trainmatrix.base.errors import MachineryError
from trainmatrix.execution.sites.nodes.cluster import Demand, Node, Reservation
from trainmatrix.execution.sites.ray import actors
from trainmatrix.execution.sites.ray.connection import NodeConnection, close_all, listen, on_nodes
from trainmatrix.planning.nvidia import visible

_MOST_REFUSALS = 10


@dataclass(frozen=True)
class _Request:
    demand: Demand
    # An actor for each node, and what each will say of where it is.
    holders: list[Any]
    answers: list[Any]
    group: Any

    def withdraw(self) -> None:
        with _failing_as_machinery():
            for holder in self.holders:
                ray.kill(holder)
            if self.group:
                ray.util.remove_placement_group(self.group)


class RayManager:
    name, whole, shares_files, settling_seconds = "Ray", "cluster", False, 0.0

    def __init__(self, connections: Sequence[NodeConnection], *, cuda: bool) -> None:
        self._connections, self._cuda = connections, cuda
        self._class = ray.remote(actors.DeviceHolder)
        self._asked: list[_Request] = []
        self._answered: set[Any] = set()
        self._refusals = 0

    def want(self, counts: Mapping[Demand, int]) -> None:
        lacking, kept = Counter(counts), []
        for request in self._asked:
            lacking[request.demand] -= 1
            request.withdraw() if lacking[request.demand] < 0 else kept.append(request)
        with _failing_as_machinery():
            self._asked = [*kept, *map(self._ask, lacking.elements())]

    def listen(self, seconds: float) -> list[Reservation]:
        answers = {answer for request in self._asked for answer in request.answers}
        with _failing_as_machinery():
            self._answered &= answers
            self._answered.update(listen(self._connections, seconds, [*answers - self._answered]))
        complete = [request for request in self._asked if self._answered.issuperset(request.answers)]
        self._asked = [request for request in self._asked if request not in complete]
        return [*filter(None, map(self._granted, complete))]

    def close(self) -> None:
        close_all(self._connections)

    def _ask(self, demand: Demand) -> _Request:
        share = {"num_gpus": demand.devices, "num_cpus": 0} if self._cuda else {"num_cpus": demand.devices}
        nodes, group = on_nodes([node.id for node in demand.nodes]), None
        places = [{"label_selector": nodes, "scheduling_strategy": "SPREAD"}]
        if demand.spread > 1:
            bundles = [{"GPU" if self._cuda else "CPU": float(demand.devices)}] * demand.spread
            group = ray.util.placement_group(bundles, "STRICT_SPREAD", bundle_label_selector=[nodes] * demand.spread)
            within = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
            places = [{"scheduling_strategy": within(group, bundle)} for bundle in range(demand.spread)]
        holders = [self._class.options(**share, **place).remote() for place in places]
        return _Request(demand, holders, [holder.where.remote() for holder in holders], group)

    def _granted(self, request: _Request) -> Reservation | None:
        demand = request.demand
        try:
            places = dict(ray.get(request.answers))
        except ray.exceptions.RayError as error:
            # A node has died, most likely. The demand remains, so `want` asks for it again.
            request.withdraw()
            self._refusals += 1
            if self._refusals > _MOST_REFUSALS * len(demand.nodes):
                raise MachineryError(f"Ray cannot place cells: {error}") from error
            return None
        self._refusals = 0
        gpus = {node: self._gpus(node, places[node.id], demand.devices) for node in demand.nodes if node.id in places}
        return Reservation(devices=demand.devices, gpus=gpus, give_up=request.withdraw)

    def _gpus(self, node: Node, cards: list[str], count: int) -> tuple[str, ...]:
        gpus = tuple(gpu.uuid for gpu in visible(node.hardware.gpus, ",".join(cards)))
        if self._cuda and len(gpus) != count:
            raise MachineryError(f"Ray granted the GPUs {cards} of node {node.name}, which its driver lacks.")
        return gpus


@contextlib.contextmanager
def _failing_as_machinery() -> Iterator[None]:
    try:
        yield
    except (ray.exceptions.RayError, ConnectionError) as error:
        raise MachineryError(f"The Ray cluster was lost: {error}") from error
