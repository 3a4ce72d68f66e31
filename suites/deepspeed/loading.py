"""The traits of `test_loaders`, through the engine's own data loader."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch.distributed as dist
from deepspeed.utils import RepeatingLoader
from engines import engine_for, join_ranks
from strategies import is_pipeline
from torch.utils.data import DistributedSampler

from trainmatrix_kit import loaders
from trainmatrix_kit.job import Job
from trainmatrix_kit.loaders import Loaded, LoadedBatch
from trainmatrix_kit.pytorch import Transformer, loaded_batch, loader_arguments, seed
from trainmatrix_kit.pytorch.loading import Augmented
from trainmatrix_kit.traits import Offer, Trait, with_traits

#: That loader always shuffles, with a seed of its own, and has two workers.
TRAINING_DATA = Trait("training_data", needs=[loaders.SHUFFLING, loaders.WORKERS], excludes=[loaders.SECOND_SEED])
REPEATING = Trait("RepeatingLoader")
_DROPPING = Trait("dataloader_drop_last", options={"config": {"dataloader_drop_last": True}})
_DECLINED = {
    loaders.OWN_BATCH_SAMPLER: "deepspeed_io takes no batch sampler",
    loaders.ITERABLE: "DeepSpeed's loader always has a sampler, which torch refuses for an iterable dataset",
    loaders.PERSISTENT_WORKERS: "DeepSpeed makes a new torch loader for each epoch",
    loaders.STATEFUL: "DeepSpeed's loader has no state_dict",
    loaders.RESUME: "DeepSpeed's checkpoints hold no position in the data, unless it has been indexed for a curriculum",
}


def loader_offer(job: Job) -> Offer:
    # A pipeline keeps the loader of its `training_data` to itself.
    own = [REPEATING] if is_pipeline(job) else [REPEATING, TRAINING_DATA]
    return Offer(traits=[*loaders.COMMON, *own], declined=_DECLINED)


def load(job: Job) -> Loaded:
    join_ranks(job.accelerator)
    job = with_traits(job, [_DROPPING] if job.has(loaders.DROP_LAST) else [])
    engine = engine_for(job, Transformer(job), training_data=Augmented(job) if job.has(TRAINING_DATA) else None)
    if is_pipeline(job) and not engine.is_first_stage():
        return Loaded([])
    seed(job, dist.get_rank())
    loader = engine.training_dataloader if job.has(TRAINING_DATA) else _loader(engine, job)
    batches = list(islice(_batches(job, loader), job.steps))
    # Left to the garbage collector, an unfinished epoch waits five seconds for each of its workers.
    loader.data.close()
    return Loaded(batches)


def _loader(engine: Any, job: Job) -> Any:
    replica, replicas = engine.data_parallel_group.rank(), engine.data_parallel_group.size()
    arguments = loader_arguments(job, engine.train_micro_batch_size_per_gpu(), replica, replicas)
    dataset, sampler = arguments["dataset"], arguments.get("sampler")
    if job.shuffle and job.has(loaders.SECOND_SEED):
        # DeepSpeed's own sampler cannot be given a seed.
        sampler = DistributedSampler(dataset, replicas, replica, seed=job.seed)
    return engine.deepspeed_io(
        dataset,
        # Given no sampler, the loader makes one, which shuffles only for training.
        route="train" if job.shuffle else "eval",
        data_sampler=sampler,
        num_local_io_workers=arguments["num_workers"],
        pin_memory=False,
    )


def _batches(job: Job, loader: Any) -> Iterator[LoadedBatch]:
    endless = None
    for epoch in count():
        loader.data_sampler.set_epoch(epoch)
        if job.has(REPEATING):
            endless = endless or RepeatingLoader(loader)
        yield from (loaded_batch(job, epoch, batch) for batch in (islice(endless, len(loader)) if endless else loader))
