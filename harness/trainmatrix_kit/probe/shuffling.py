"""Records the orders of torch's shuffling samplers, and makes a run on one device take those of the ranks."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler

from trainmatrix_kit.probe.account import Shuffle

_MOST_SHUFFLES, _MOST_INDICES = 100, 100_000


def follow_samplers(shuffles: list[Shuffle], orders_file: str | None) -> None:
    """The file has pairs of a dataset's length and the start of an order, which are taken in turn."""
    orders: list[tuple[int, list[int]]] = json.loads(Path(orders_file).read_text()) if orders_file else []

    def recording(kind: str, iterate: Callable[[Any], Iterator[int]]) -> Callable[[Any], Iterator[int]]:
        @functools.wraps(iterate)
        def call(sampler: Any) -> Iterator[int]:
            indices = iterate(sampler)
            if not getattr(sampler, "shuffle", True) or len(shuffles) >= _MOST_SHUFFLES:
                return indices
            length = len(sampler.dataset if kind == "DistributedSampler" else sampler.data_source)
            if given := next((order for order in orders if order[0] == length), None):
                orders.remove(given)
                indices = _led_by(given[1], indices)
            return _noting(Shuffle(kind, length, getattr(sampler, "epoch", None)), shuffles, indices)

        return call

    for sampler in (RandomSampler, DistributedSampler):
        sampler.__iter__ = recording(sampler.__name__, sampler.__iter__)


def _led_by(start: list[int], indices: Iterator[int]) -> Iterator[int]:
    taken = set(start)
    rest = [index for index in indices if index not in taken]
    yield from (*start, *rest)


def _noting(shuffle: Shuffle, shuffles: list[Shuffle], indices: Iterator[int]) -> Iterator[int]:
    # Loaders make iterators that they never start.
    shuffles.append(shuffle)
    for index in indices:
        if len(shuffle.order) < _MOST_INDICES:
            shuffle.order.append(int(index))
        yield index
