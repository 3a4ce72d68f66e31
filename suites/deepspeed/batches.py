"""Each step's micro-batches, from the engine's own data loader."""

from collections.abc import Iterator
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from trainmatrix_kit.frameworks.deepspeed_engine import Engine
from trainmatrix_kit.job import Job
from trainmatrix_kit.pytorch import Samples, loss_sum
from trainmatrix_kit.workloads import IGNORE

#: (tokens, (labels, weight of the micro-batch's summed loss)). A pipeline takes its data in this shape.
MicroBatch = tuple[Tensor, tuple[Tensor, Tensor]]


def weighted_loss(logits: Tensor, target: tuple[Tensor, Tensor]) -> Tensor:
    labels, weight = target
    return loss_sum(logits, labels) * weight


def epoch_of(engine: Engine, job: Job, epoch: int) -> list[dict[str, Tensor]]:
    """This replica's micro-batches. Given no sampler, the loader makes one that shuffles."""
    dataset = Samples(job)
    group = engine.data_parallel_group
    sampler = None if job.shuffle else DistributedSampler(dataset, group.size(), group.rank(), shuffle=False)
    loader = engine.deepspeed_io(dataset, data_sampler=sampler, num_local_io_workers=0, pin_memory=False)
    loader.data_sampler.set_epoch(epoch)
    # Starting a loader draws a random number, which would change dropout's masks in a run that resumes mid-epoch.
    with torch.random.fork_rng(devices=[]):
        return list(loader)


def windows(engine: Engine, job: Job) -> Iterator[list[MicroBatch]]:
    """The remaining steps. The position in the data follows from the engine's count of steps, which it restores."""
    loaded = cache(partial(epoch_of, engine, job))
    for step in range(engine.global_steps, job.steps):
        epoch, position = divmod(step, job.steps_per_epoch)
        batches = loaded(epoch)[position * job.accumulation :][: job.accumulation]
        batches = [{key: value.to(engine.device) for key, value in batch.items()} for batch in batches]
        labels = torch.stack([(batch["labels"] != IGNORE).sum() for batch in batches]).sum()
        dist.all_reduce(labels, group=engine.data_parallel_group)
        # The engine takes the mean over replicas and micro-batches, and the job wants the mean over labels.
        weight = engine.dp_world_size * len(batches) / labels
        yield [(batch["tokens"], (batch["labels"], weight)) for batch in batches]
