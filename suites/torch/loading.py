"""torch's `DataLoader` with a `DistributedSampler`. Neither depends on the strategy."""

from itertools import count, islice

import checkpoints
import torch
from torch.utils.data import DataLoader, DistributedSampler

from trainmatrix_kit import Job, Offer, loaders, pytorch
from trainmatrix_kit.loaders import Loaded, LoadedBatch
from trainmatrix_kit.traits import Trait

GENERATOR = Trait("a generator of the loader's own")
SAMPLER_DROPS = Trait("DistributedSampler(drop_last=True)", needs=[loaders.SHUFFLING, loaders.DROP_LAST])
PREFETCH = Trait("prefetch_factor=1", options={"prefetch_factor": 1}, needs=[loaders.WORKERS])


def loader_offer(job: Job) -> Offer:
    if job.strategy not in ("single", "ddp"):
        return Offer(traits=[])
    return Offer(
        traits=[*loaders.COMMON, GENERATOR, SAMPLER_DROPS, PREFETCH],
        declined={loaders.STATEFUL: "torch's loader has no state; StatefulDataLoader belongs to torchdata"},
        # Each worker drops a last batch of its own, as the docs say.
        conflicts=[(loaders.ITERABLE, loaders.WORKERS, loaders.DROP_LAST)],
    )


def load(job: Job) -> Loaded:
    """A job that resumes sets the epoch, and skips the batches that it has had."""
    if job.strategy != "single":
        pytorch.join_ranks(job.accelerator)
    rank = checkpoints.own_rank()
    pytorch.seed(job, rank)
    loader = _loader(job, rank)
    first, skipped, steps = torch.load(job.resume_from / "position.pt") if job.resume_from else (0, 0, 0)
    batches: list[LoadedBatch] = []
    for epoch in count(first):
        for sampler in (loader.sampler, loader.batch_sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        rest = islice(loader, skipped, skipped + job.steps - steps)
        own = [pytorch.loaded_batch(job, epoch, batch) for batch in rest]
        batches, steps = batches + own, steps + len(own)
        if steps == job.steps or not (own or skipped):
            break
        skipped = 0
    if job.save_to and rank == 0:
        torch.save((epoch, skipped + len(own), steps), job.save_to / "position.pt")
    return Loaded(batches)


def _loader(job: Job, rank: int) -> DataLoader:
    arguments = pytorch.loader_arguments(job, job.batch_size // job.devices, rank, job.devices)
    if "shuffle" in arguments:
        arguments["sampler"] = DistributedSampler(
            arguments["dataset"],
            num_replicas=job.devices,
            rank=rank,
            shuffle=arguments.pop("shuffle"),
            seed=job.seed,
            drop_last=job.has(SAMPLER_DROPS),
        )
    if job.has(GENERATOR):
        arguments["generator"] = torch.Generator().manual_seed(job.random_seed(rank))
        # The workers' seeds must then not come from the global generator, which is made the same everywhere.
        torch.manual_seed(0)
    return DataLoader(**arguments, **job.options)
