"""A simulated site for the real search of `trainmatrix scan`. No process is started: trials are made up."""

import random
from dataclasses import dataclass, field, replace

from trainmatrix.analysis.suspects import Device, Search, Trial

FAULTS = ("wrong", "bits", "slow", "slow device", "hangs", "cut off")


@dataclass
class Simulated:
    size: int
    # By node, or by a sorted pair of nodes.
    faults: dict = field(default_factory=dict)
    gpus: int = 2
    # Of the nodes that are unlike the others.
    kinds: dict = field(default_factory=dict)
    seed: int = 0
    # Faults that show only in a group's first trial.
    once: bool = False

    def scan(self, **options):
        self._random, self._seen = random.Random(self.seed), set()
        search = Search(kinds={f"n{number}": "alike" for number in range(self.size)} | self.kinds, **options)
        while groups := search.next_round():
            nodes = [node for group in groups for node in group]
            assert len(nodes) == len(set(nodes)), "the groups of a round share a node"
            lost = {node: "it is silent" for node in nodes if self.faults.get(node) == "cut off"}
            search = replace(search, rounds=[*search.rounds, [*map(self._trial, groups)]], lost=search.lost | lost)
        return search

    def _trial(self, group):
        faults = {self.faults.get(key) for key in (*group, group)} if not (self.once and group in self._seen) else set()
        self._seen.add(group)
        if faults & {"hangs", "cut off"}:
            return Trial(nodes=group, hung="over its limit")
        devices = [self._device(node, number) for node in group for number in range(self.gpus)]
        apart = len({device.bits for device in devices}) > 1
        return Trial(
            nodes=group,
            wrong="an element is wrong" if "wrong" in faults else "the bits differ" if apart else None,
            # Healthy links differ by up to a third.
            bandwidth=self._random.uniform(75, 100) / (3 if "slow" in faults else 1),
            devices=devices,
        )

    def _device(self, node, number):
        fault = self.faults.get(node) if number == self.gpus - 1 else None
        seconds = self._random.uniform(1, 1.3) * (3 if fault == "slow device" else 1)
        bits = "odd" if fault == "bits" else "usual"
        return Device(node=node, name=f"GPU-{node}-{number}", kind="H100", bits=bits, seconds=seconds)


def with_bad_nodes(size, count, seed):
    """Every third one has bad nodes as neighbours, which the first round pairs with each other."""
    chosen = random.Random(seed)
    first = chosen.randrange(size - count)
    nodes = range(first, first + count) if seed % 3 == 0 else chosen.sample(range(size), count)
    return Simulated(size, {f"n{number}": chosen.choice(FAULTS) for number in nodes}, seed=seed)
