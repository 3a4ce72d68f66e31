"""Were the ranks on the machines that the cell claims? And what did the training cost there?"""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from trainmatrix_kit.cell import Cell
from trainmatrix_kit.phrases import listed


def against_nodes(cell: Cell, hosts: Sequence[str]) -> list[str]:
    """`hosts` has the machine that each rank observed."""
    if cell.nodes == 1:
        return []
    counts = Counter(hosts)
    cell.record(**{"hosts by rank": list(hosts)})
    if len(counts) == cell.nodes and len(set(counts.values())) == 1:
        return []
    where = listed([f"{count} on {host}" for host, count in counts.items()], 8)
    return [f"the ranks should be spread evenly over {cell.nodes} machines, and there are {where}"]


def record_cost(cell: Cell, moments: Iterable[Sequence[float]], memory: Iterable[int]) -> None:
    """`moments` has, for each rank, the time at which each step came to the same point. `memory` is in bytes."""
    # The first step also makes buckets, optimizer state and connections.
    steps = [[later - earlier for earlier, later in pairwise(own[1:])] for own in moments]
    if medians := [statistics.median(own) for own in steps if own]:
        cell.measure("step time", max(medians), "s")
    if most := max(memory, default=0):
        cell.measure("peak memory", most / 2**20, "MiB")
