"""Did a loader, built as people build them, give each rank the right samples and random numbers?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from trainmatrix_kit import loaders
from trainmatrix_kit.job import Job
from trainmatrix_kit.loaders import LoadedBatch
from trainmatrix_kit.phrases import listed
from trainmatrix_kit.traits import Trait
from trainmatrix_kit.trials import Trials

#: The batches of each rank that reads data.
Shares = list[list[LoadedBatch]]


def against_traits(trials: Trials, job: Job, _: Sequence[Trait]) -> list[str]:
    shares = _load(trials, job)
    if counts := {len(share) for share in shares or [[]]} - {job.steps}:
        return [f"a rank got {min(counts)} batches, and the job has {job.steps}"]
    return (
        _epochs(job, shares)
        or _draws(job, shares)
        or (_other_seed(trials, job, shares) if job.has(loaders.SECOND_SEED) else [])
        or (_resumes(trials, job, shares) if job.has(loaders.RESUME) else [])
    )


def _load(trials: Trials, job: Job) -> Shares:
    return [loaded.batches for loaded in trials.load(job) if loaded.batches]


def _order(shares: Shares, epoch: int) -> list[list[int]]:
    return [[sample for batch in share if batch.epoch == epoch for sample in batch.samples] for share in shares]


def _epochs(job: Job, shares: Shares) -> list[str]:
    """The first two epochs, which are whole."""
    if len({tuple(batch.epoch for batch in share) for share in shares}) > 1:
        lengths = (sum(batch.epoch == 0 for batch in share) for share in shares)
        return [f"the ranks' epochs end at different steps; the first has {listed(lengths, 8)} batches"]
    lines = [line for epoch in (0, 1) for line in _epoch(job, epoch, _order(shares, epoch))]
    if job.shuffle and not lines:
        if all(own == sorted(own) for own in _order(shares, 0)):
            lines.append("epoch 1 was not shuffled")
        elif _order(shares, 0) == _order(shares, 1):
            lines.append("the second epoch came in the same order as the first")
    return lines


def _epoch(job: Job, epoch: int, order: list[list[int]]) -> list[str]:
    own_sampler = job.has(loaders.OWN_SAMPLER) or job.has(loaders.OWN_BATCH_SAMPLER)
    first = epoch * job.samples if own_sampler else 0
    seen, expected = Counter(sample for own in order for sample in own), Counter(range(first, first + job.samples))
    if own_sampler and seen and not seen & expected:
        return [
            f"set_epoch did not reach the sampler: epoch {epoch + 1} has the samples of {min(seen) // job.samples + 1}"
        ]
    # The last batch may be filled up with repeats, or with `drop_last` left out.
    remainder = job.samples % job.batch_size
    spare = (remainder, 0) if job.has(loaders.DROP_LAST) else (0, -job.samples % job.batch_size)
    lines = [
        f"epoch {epoch + 1} {verb} {samples.total()} of {job.samples} samples: {listed(sorted(samples))}"
        for verb, samples, allowed in zip(
            ("left out", "repeated"), (expected - seen, seen - expected), spare, strict=True
        )
        if samples.total() > allowed
    ]
    if job.has(loaders.DROP_LAST) and seen == expected:
        lines.append(f"epoch {epoch + 1} has all {job.samples} samples, although its last batch should be dropped")
    return lines


def _drawn(shares: Shares, generator: str) -> dict[float, list[tuple[int, int]]]:
    """The share and the epoch of each time that a number was drawn."""
    places: dict[float, list[tuple[int, int]]] = {}
    for number, share in enumerate(shares):
        for batch in share:
            # A framework that fills up the last batch may copy samples, with their numbers.
            for _, draw in set(zip(batch.samples, batch.draws[generator], strict=True)):
                places.setdefault(draw, []).append((number, batch.epoch))
    return places


def _draws(job: Job, shares: Shares) -> list[str]:
    if not job.has(loaders.WORKERS):
        return []
    if not all(batch.draws for share in shares for batch in share):
        return ["some samples were not loaded in a worker"]
    lines = []
    for generator in shares[0][0].draws:
        drawn = _drawn(shares, generator)
        repeats = [places for places in drawn.values() if len(places) > 1]
        copies = (shares[0][-1].epoch + 1) * (-job.samples % job.batch_size)
        if len(repeats) > copies:
            ranks, epochs = ({place[part] for place in repeats[0]} for part in (0, 1))
            where = "on different ranks" if len(ranks) > 1 else "in each epoch" if len(epochs) > 1 else "in each worker"
            lines.append(f"{generator} drew the same numbers {where}, so augmentation repeats itself")
    return lines


def _other_seed(trials: Trials, job: Job, shares: Shares) -> list[str]:
    if not (job.shuffle or job.has(loaders.WORKERS)):
        return []
    # Not the next seed: torch's sampler adds the epoch to it, and people add the rank.
    other = replace(job, seed=(job.seed + 12345) % 2**31, steps=2)
    others, lines = _load(trials, other), []
    if job.shuffle and [share[0].samples for share in shares] == [share[0].samples for share in others]:
        lines.append(f"the seeds {job.seed} and {other.seed} shuffle the data alike")
    for generator in shares[0][0].draws:
        if _drawn(shares, generator).keys() & _drawn(others, generator).keys():
            lines.append(
                f"under the seeds {job.seed} and {other.seed}, {generator} drew the same numbers in the workers"
            )
    return lines


def _resumes(trials: Trials, job: Job, unbroken: Shares) -> list[str]:
    first_epoch = sum(batch.epoch == 0 for batch in unbroken[0])
    lines = _resumes_at(trials, job, unbroken, first_epoch + 2)
    return lines or (_resumes_at(trials, job, unbroken, first_epoch) if job.has(loaders.RESUME_AT_EPOCH_END) else [])


def _resumes_at(trials: Trials, job: Job, unbroken: Shares, saved_at: int) -> list[str]:
    """Only the order is compared, because no framework promises to restore the workers' generators."""
    checkpoint = trials.cell.directory("checkpoint")
    before = _load(trials, replace(job, steps=saved_at, save_to=checkpoint))
    if _samples(before) != _samples([share[:saved_at] for share in unbroken]):
        return ["two runs with the same seed got different samples"]
    resumed, expected = _samples(_load(trials, replace(job, resume_from=checkpoint))), _samples(unbroken)
    for own, whole in zip(resumed or [[]] * len(expected), expected, strict=True):
        for step, (batch, right) in enumerate(zip(own, whole[saved_at:], strict=False), start=saved_at + 1):
            if batch != right:
                known = f"those of step {whole.index(batch) + 1}" if batch in whole else listed(batch)
                return [f"resumed after step {saved_at}, step {step} got {known}, and not {listed(right)}"]
        if len(own) != job.steps - saved_at:
            return [f"resumed after step {saved_at} of {job.steps}, the loader gave {len(own)} more batches"]
    return []


def _samples(shares: Shares) -> list[list[list[int]]]:
    return [[batch.samples for batch in share] for share in shares]
