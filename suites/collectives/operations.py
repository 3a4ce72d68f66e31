"""Six collectives, each with the result that it must give, which every rank works out for itself."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


def _noise(key: int, count: int, device: torch.device) -> Tensor:
    """64 random bits for each element. It is a hash of the places, as torch's generator differs between GPU models."""
    bits = torch.arange(count, device=device) + (key * 0x9E3779B97F4A7C15) % 2**62
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        bits *= factor
        bits ^= (bits >> 32) & 0xFFFFFFFF
    return bits


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What each rank puts in. Any rank can make any other's, so no collective is needed to check one."""

    seed: int
    ranks: int
    dtype: torch.dtype
    device: torch.device
    #: The elements of one rank's part. Scattered and gathered tensors have such a part for each rank.
    count: int

    def part(self, rank: int, index: int = 0, *, summed: bool = False) -> Tensor:
        """Numbers that use all bits of the dtype. To be `summed`, they are whole, and no sum of them is rounded."""
        bits = _noise((self.seed * self.ranks + rank) * self.ranks + index, self.count, self.device)
        if not self.dtype.is_floating_point:
            info, share = torch.iinfo(self.dtype), self.ranks if summed else 1
            low, high = max(-(-info.min // share), -(2**61)), min(info.max // share, 2**61)
        elif summed:
            high = int(2 / torch.finfo(self.dtype).eps) // self.ranks
            low = -high
        else:
            return ((bits >> 10).double() / 2**50).to(self.dtype)
        return (bits % (high - low + 1) + low).to(self.dtype)

    def parts(self, rank: int, *, summed: bool = False) -> Tensor:
        return torch.cat([self.part(rank, index, summed=summed) for index in range(self.ranks)])

    def reduced(self, combine: Callable[[Tensor, Tensor], Tensor], index: int = 0) -> Tensor:
        return functools.reduce(combine, (self.part(rank, index, summed=True) for rank in range(self.ranks)))

    def blank(self, parts: int = 1) -> Tensor:
        return torch.zeros(self.count * parts, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Call:
    """A collective that is ready to run, into `result`."""

    run: Callable[[], object]
    result: Tensor
    expected: Callable[[], Tensor]
    #: What tells it from the collective's other calls, and for each part of `result` the rank that it came from.
    label: str = ""
    sources: tuple[int, ...] = ()


def all_reduce(inputs: Inputs, rank: int) -> list[Call]:
    def call(name: str, combine: Callable[[Tensor, Tensor], Tensor]) -> Call:
        own = inputs.part(rank, summed=True)
        run = functools.partial(dist.all_reduce, own, getattr(dist.ReduceOp, name))
        return Call(run, own, lambda: inputs.reduced(combine), f"with {name}")

    return [call("SUM", torch.add), call("MAX", torch.maximum), call("MIN", torch.minimum)]


def all_gather(inputs: Inputs, rank: int) -> list[Call]:
    own, result, ranks = inputs.part(rank), inputs.blank(inputs.ranks), tuple(range(inputs.ranks))
    run = functools.partial(dist.all_gather_into_tensor, result, own)
    return [Call(run, result, lambda: torch.cat([inputs.part(other) for other in ranks]), sources=ranks)]


def reduce_scatter(inputs: Inputs, rank: int) -> list[Call]:
    own, result = inputs.parts(rank, summed=True), inputs.blank()
    return [Call(lambda: dist.reduce_scatter_tensor(result, own), result, lambda: inputs.reduced(torch.add, rank))]


def broadcast(inputs: Inputs, rank: int) -> list[Call]:
    def call(root: int) -> Call:
        own = inputs.part(rank)
        return Call(lambda: dist.broadcast(own, root), own, lambda: inputs.part(root), sources=(root,))

    return [call(0), call(inputs.ranks - 1)]


def all_to_all(inputs: Inputs, rank: int) -> list[Call]:
    own, result, ranks = inputs.parts(rank), inputs.blank(inputs.ranks), tuple(range(inputs.ranks))
    run = functools.partial(dist.all_to_all_single, result, own)
    return [Call(run, result, lambda: torch.cat([inputs.part(other, rank) for other in ranks]), sources=ranks)]


def send_receive(inputs: Inputs, rank: int) -> list[Call]:
    """Around the ring of ranks, one way and then the other."""

    def call(step: int) -> Call:
        own, result, source = inputs.part(rank), inputs.blank(), (rank - step) % inputs.ranks

        def run() -> None:
            both = [dist.P2POp(dist.isend, own, (rank + step) % inputs.ranks), dist.P2POp(dist.irecv, result, source)]
            for request in dist.batch_isend_irecv(both):
                request.wait()

        return Call(run, result, lambda: inputs.part(source), sources=(source,))

    return [call(1), call(-1)]


@dataclass(frozen=True)
class Collective:
    name: str
    calls: Callable[[Inputs, int], list[Call]]
    #: Whether its largest tensor has a part for each rank.
    has_parts: bool
    #: From the bytes of that tensor in a second to the bus bandwidth, for so many ranks, as nccl-tests defines it.
    bus_factor: Callable[[int], float]


COLLECTIVES = (
    Collective("all-reduce", all_reduce, False, lambda ranks: 2 * (ranks - 1) / ranks),
    Collective("all-gather", all_gather, True, lambda ranks: (ranks - 1) / ranks),
    Collective("reduce-scatter", reduce_scatter, True, lambda ranks: (ranks - 1) / ranks),
    Collective("broadcast", broadcast, False, lambda _: 1.0),
    Collective("all-to-all", all_to_all, True, lambda ranks: (ranks - 1) / ranks),
    Collective("send-receive", send_receive, False, lambda _: 1.0),
)


def mistake(call: Call) -> str | None:
    """How the result of a call that has run differs from what it must be."""
    seen, expected = call.result, call.expected()
    if torch.equal(seen, expected):
        return None
    wrong = (seen != expected).nonzero().flatten()
    first = int(wrong[0])
    source = f", from rank {call.sources[first * len(call.sources) // len(seen)]}," if call.sources else ""
    return (
        f"{len(wrong):,} of {len(seen):,} elements are wrong; "
        f"element {first}{source} is {seen[first].item()!r}, and not {expected[first].item()!r}"
    )
