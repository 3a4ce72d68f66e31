"""The accounts of a script's ranks, put together into whole tensors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainmatrix_kit.probe.account import WIDTH, Account, Parameter, Piece
from trainmatrix_kit.workloads import Array


@dataclass(frozen=True)
class Whole:
    sketch: Array
    norm: float


#: Stands for a gradient that is absent. Some frameworks give an unused parameter zeros, and others nothing.
ZERO = Whole(np.zeros(WIDTH), 0.0)


def _wholes(by_rank: Iterable[Mapping[str, Piece]]) -> dict[str, Whole]:
    """Of replicas, the lowest rank's counts."""
    pieces: dict[str, dict[tuple[int, ...], Piece]] = {}
    for held in by_rank:
        for name, piece in held.items():
            pieces.setdefault(name, {}).setdefault(piece.place, piece)
    return {
        name: Whole(
            np.sum([piece.sketch for piece in places.values()], axis=0),
            math.sqrt(sum(piece.squares for piece in places.values())),
        )
        for name, places in pieces.items()
    }


class Training:
    def __init__(self, accounts: Sequence[Account]) -> None:
        self.accounts = accounts
        self.steps = len(accounts[0].steps)
        #: For each step, that of each rank.
        self.by_rank = [[account.steps[step] for account in accounts] for step in range(self.steps)]
        self.parameters: dict[str, Parameter] = {}
        for name, parameter in (item for account in accounts for item in account.parameters.items()):
            first = self.parameters.setdefault(name, parameter)
            self.parameters[name] = replace(first, in_optimizer=first.in_optimizer or parameter.in_optimizer)
        self.gradients = [_wholes(step.gradients for step in ranks) for ranks in self.by_rank]
        self.unclipped = [_wholes(step.gradients | step.unclipped for step in ranks) for ranks in self.by_rank]
        #: Before each step, and then after the last.
        self.weights = [_wholes(step.weights for step in ranks) for ranks in self.by_rank]
        self.weights.append(_wholes(account.final for account in accounts))
        self.settings = [{name: one for step in ranks for name, one in step.settings.items()} for ranks in self.by_rank]

    @property
    def devices(self) -> int:
        return len(self.accounts)

    def size(self, name: str) -> int:
        return math.prod(self.parameters[name].shape)

    def update(self, step: int, name: str) -> Array:
        before, after = self.weights[step], self.weights[step + 1]
        return after[name].sketch - before[name].sketch if name in before and name in after else ZERO.sketch

    def clips(self, step: int) -> bool:
        return any(rank.unclipped for rank in self.by_rank[step])

    def micro_batches(self, step: int) -> int:
        return max(len(self.by_rank[step][0].losses), 1)


def length(vector: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(vector))


def projection(seen: Array, expected: Array) -> float:
    """The factor by which `expected` comes closest to `seen`."""
    with np.errstate(all="ignore"):
        return float(np.vdot(seen, expected) / np.vdot(expected, expected))


def times(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= abs(ratio) < 100 and abs(ratio - 1) >= 0.01 else f"{ratio:.5g}"
