"""Loaders as `ray.train.torch.prepare_data_loader` makes them, for `test_loaders`."""

from collections.abc import Iterator
from itertools import islice

import ray.train
import ray.train.torch
import torch
from torch.utils.data import DataLoader, DistributedSampler

from trainmatrix_kit import Job, Offer, Trait, loaders, pytorch
from trainmatrix_kit.loaders import ITERABLE, OWN_BATCH_SAMPLER, OWN_SAMPLER, Loaded, LoadedBatch

DISTRIBUTED_SAMPLER = Trait("a DistributedSampler of one's own", excludes=[OWN_SAMPLER, OWN_BATCH_SAMPLER, ITERABLE])
STAYS = Trait("move_to_device=False", options={"prepare_data_loader": {"move_to_device": False}})
NO_STREAM = Trait("auto_transfer=False", options={"prepare_data_loader": {"auto_transfer": False}})


def offer(job: Job) -> Offer:
    no_position = "Ray Train keeps no position for a torch loader"
    return Offer(
        traits=(*loaders.COMMON, DISTRIBUTED_SAMPLER, STAYS, NO_STREAM),
        declined={loaders.STATEFUL: no_position, loaders.RESUME: no_position},
        # Each worker of an iterable dataset ends with a short batch of its own, as torch documents.
        conflicts=[[ITERABLE, loaders.WORKERS, loaders.RAGGED]],
        # The first passes, and the second is the known issue of suite.toml.
        suspects=[
            [loaders.SHUFFLING, loaders.SECOND_SEED, DISTRIBUTED_SAMPLER],
            [loaders.SHUFFLING, loaders.SECOND_SEED],
        ],
    )


def load(job: Job) -> Loaded:
    return Loaded(list(islice(_batches(job), job.steps)))


def _batches(job: Job) -> Iterator[LoadedBatch]:
    context = ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    arguments = pytorch.loader_arguments(job, job.batch_size // workers, rank, workers)
    if job.has(DISTRIBUTED_SAMPLER):
        arguments["sampler"] = DistributedSampler(arguments["dataset"], shuffle=arguments.pop("shuffle"), seed=job.seed)
    # Ray would replace any other sampler, and warns of that.
    own = job.has(OWN_SAMPLER) or job.has(OWN_BATCH_SAMPLER)
    pytorch.seed(job, rank)
    plain = DataLoader(**arguments, generator=torch.Generator().manual_seed(job.random_seed(rank)))
    settings = job.options.get("prepare_data_loader", {})
    loader = ray.train.torch.prepare_data_loader(plain, add_dist_sampler=not own, **settings)
    for epoch in range(loaders.MOST_EPOCHS):
        for sampler in (loader.sampler, loader.batch_sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        for batch in loader:
            yield pytorch.loaded_batch(job, epoch, batch)
