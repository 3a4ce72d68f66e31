"""Which samples went into a script's model: on each rank, in each epoch, and against one device."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainmatrix_kit.judges.probed.training import Training
from trainmatrix_kit.phrases import listed
from trainmatrix_kit.probe.account import Batch, Step


class Place(NamedTuple):
    """A sample within a step: the number of its batch, counted through the ranks, and its row there."""

    batch: int
    row: int


def batches(training: Training, step: int) -> list[Batch]:
    return [batch for rank in training.by_rank[step] for batch in rank.batches]


def _keys(step: Step) -> list[Hashable]:
    return [key for batch in step.batches for key in _keys_of(batch)]


def _keys_of(batch: Batch) -> list[Hashable]:
    return [*batch.tokens, *map(tuple, batch.values)]


def micro_batches_differ(step: Step) -> bool:
    return len({tuple(_keys_of(batch)) for batch in step.batches}) > 1


def between_ranks(own: Training) -> list[str]:
    # Under tensor parallelism, ranks share their samples by design.
    if own.devices == 1 or any(parameter.split_across for parameter in own.parameters.values()):
        return []
    advice = "give each rank its share, as DistributedSampler or the framework's prepared loader does"
    seen = [[Counter(map(hash, _keys(rank))) for rank in step] for step in own.by_rank]
    for one in range(1, own.devices):
        for other in range(one):
            # A model's first input may be a constant. Equal samples give equal losses too.
            if all(ranks[one] == ranks[other] for ranks in seen) and _same_losses(own, one, other):
                return [f"ranks {other} and {one} train on the same samples in every step", advice]
    of_ranks = [sum((ranks[rank] for ranks in seen), Counter[int]()) for rank in range(own.devices)]
    total = sum(of_ranks, Counter[int]())
    repeats = total.total() - len(total)
    # Where the data repeats, or a new epoch has begun, some of the repeats are all but sure to be on one rank.
    by_chance = any(len(rank) < rank.total() for rank in of_ranks) or (1 - 1 / own.devices) ** repeats > 1e-4
    if not by_chance and 0.1 * total.total() <= repeats and len(total) > max(map(len, of_ranks)):
        return [f"{repeats} of the {total.total()} samples were also trained on by another rank", advice]
    return []


def _same_losses(own: Training, one: int, other: int) -> bool:
    first = own.by_rank[0]
    a, b = first[one].losses, first[other].losses
    return bool(a) and len(a) == len(b) and bool(np.allclose(a, b, rtol=1e-4, atol=0))


def _epochs(own: Training) -> list[int | None]:
    return [one.epoch for one in own.accounts[0].shuffles if one.kind == "DistributedSampler"]


def spans_epochs(own: Training) -> bool:
    return len(_epochs(own)) > 1


def between_epochs(own: Training) -> list[str]:
    order = [tuple(_keys_of(batch)) for step in own.accounts[0].steps for batch in step.batches]
    repeats = any(order[period:] == order[:-period] for period in range(2, len(order)))
    if spans_epochs(own) and len(set(_epochs(own))) == 1 and repeats and len(set(order)) > 1:
        return ["the second epoch has the order of the first: call the DistributedSampler's set_epoch before each"]
    return []


def only_order_differs(own: Training, reference: Training) -> bool:
    """Whether both shuffle with torch's samplers, in batches of the same size and in different orders."""
    ours, theirs = orders(own), orders(reference)
    sizes = {sum(map(len, batches(run, 0))) for run in (own, reference)}
    return len(sizes) == 1 and any(a[0] == b[0] and a[1][:8] != b[1][:8] for a in ours[:1] for b in theirs[:1])


def orders(own: Training) -> list[tuple[int, list[int]]]:
    """For each pass through a sampler: the dataset's length, and the order in which the ranks together read it."""
    found = []
    for ranks in zip(*(account.shuffles for account in own.accounts), strict=False):
        shares = [one.order for one in (ranks if ranks[0].kind == "DistributedSampler" else ranks[:1])]
        found.append(
            (ranks[0].length, [*dict.fromkeys(index for turn in zip(*shares, strict=False) for index in turn)])
        )
    return found


def pairs(own: Sequence[Batch], reference: Sequence[Batch], tolerance: float) -> dict[Place, Place]:
    """For each sample of `own` that the reference has too, its place there."""
    return dict(_by_tokens(own, reference)) | dict(_by_values(own, reference, tolerance))


def _by_tokens(own: Sequence[Batch], reference: Sequence[Batch]) -> Iterator[tuple[Place, Place]]:
    def rows(some: Sequence[Batch]) -> dict[Place, tuple[int, int, int]]:
        return {Place(at, row): keys for at, batch in enumerate(some) for row, keys in enumerate(batch.tokens)}

    left, free = rows(own), rows(reference)
    # Whole rows are paired first, and then those that agree without their padding.
    for kinds in (1, 3):
        having: dict[int, list[Place]] = {}
        for place, keys in free.items():
            for key in keys[:kinds]:
                having.setdefault(key, []).append(place)
        for place, keys in list(left.items()):
            if found := next((one for key in keys[:kinds] for one in having.get(key, ()) if one in free), None):
                del left[place], free[found]
                yield place, found


def _by_values(own: Sequence[Batch], reference: Sequence[Batch], tolerance: float) -> Iterator[tuple[Place, Place]]:
    places = [Place(at, row) for at, batch in enumerate(reference) for row in range(len(batch.values))]
    if not places:
        return
    values = np.array([row for batch in reference for row in batch.values])
    for at, batch in enumerate(own):
        for row, sketch in enumerate(batch.values):
            distances = np.nan_to_num(np.linalg.norm(values - sketch, axis=1), nan=np.inf)
            if distances[nearest := int(distances.argmin())] <= tolerance * np.linalg.norm(sketch):
                values[nearest] = np.nan
                yield Place(at, row), places[nearest]


def against_reference(own: Training, reference: Training, step: int, tolerance: float) -> list[str]:
    ours, theirs = batches(own, step), batches(reference, step)
    count, expected, common = sum(map(len, ours)), sum(map(len, theirs)), len(pairs(ours, theirs, tolerance))
    if not count or count == expected == common:
        return []
    if count != expected:
        each = f" ({listed(sum(map(len, rank.batches)) for rank in own.by_rank[step])})" if own.devices > 1 else ""
        return [
            f"the runs did not see the same samples: step {step + 1} has {count}{each}, and {expected} on one device",
            f"keep the global batch the same: give the batch size for each device as {{{expected}/devices}}"
            if not step
            else "if an epoch ends there, the ranks' shares were padded or cut: use more data, or fewer --steps",
        ]
    starts = [
        [one.order[:8] for one in account.shuffles if one.kind == "RandomSampler"][:1] for account in own.accounts
    ]
    if any(start != starts[0] for start in starts):
        advice = "each rank shuffles the whole dataset in its own way: share it out, as DistributedSampler does"
    else:
        advice = (
            "draw one order for all ranks and share it out; for the check, turn off what is random in a sample, "
            "such as augmentation or masking"
        )
    return [f"the runs did not see the same samples: in step {step + 1}, {common} of {count} are one device's", advice]
