"""Paddle's loader as people build it."""

import json
import random
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.io import BatchSampler, DataLoader, Dataset, DistributedBatchSampler, IterableDataset, Sampler

from trainmatrix_kit import Job, loaders
from trainmatrix_kit.loaders import Loaded, LoadedBatch
from trainmatrix_kit.workloads import Array

_GENERATORS = ("Paddle", "NumPy", "Python's random")


class Augmented(Dataset):
    """In a worker, each sample has a number from each of the generators that augmentation uses."""

    def __init__(self, job: Job, size: int) -> None:
        self.tokens = job.dataset(size).tokens

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, Array]:
        if paddle.io.get_worker_info() is None:
            return {"tokens": self.tokens[index]}
        with paddle.device.device_guard("cpu"):
            draws = [paddle.rand([1], "float64").item(), np.random.random(), random.random()]
        return {"tokens": self.tokens[index], "draws": np.array(draws)}


class Stream(IterableDataset):
    def __init__(self, samples: Augmented, numbers: list[int]) -> None:
        self.samples, self.numbers = samples, numbers

    def __iter__(self) -> Iterator[dict[str, Array]]:
        worker = paddle.io.get_worker_info()
        own = self.numbers[worker.id :: worker.num_workers] if worker else self.numbers
        return (self.samples[number] for number in own)


class Curriculum(Sampler):
    """Each epoch has samples of its own."""

    def __init__(self, size: int, numbers: list[int]) -> None:
        self.size, self.numbers, self.epoch = size, numbers, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[int]:
        return (self.epoch * self.size + number for number in self.numbers)


class CurriculumBatches(BatchSampler):
    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)


def _loader(job: Job) -> tuple[DataLoader, Any]:
    """And the object that has `set_epoch`, if there is one."""
    size, drop_last = job.batch_size // job.devices, job.has(loaders.DROP_LAST)
    share = [*range(job.samples), *range(-job.samples % job.devices)][dist.get_rank() :: job.devices]
    settings = {
        "num_workers": 2 * job.has(loaders.WORKERS),
        "persistent_workers": job.has(loaders.PERSISTENT_WORKERS),
        **job.options.get("loader", {}),
    }
    own_sampler = job.has(loaders.OWN_SAMPLER) or job.has(loaders.OWN_BATCH_SAMPLER)
    samples = Augmented(job, job.samples * (loaders.MOST_EPOCHS if own_sampler else 1))
    if job.has(loaders.ITERABLE):
        return DataLoader(Stream(samples, share), batch_size=size, drop_last=drop_last, **settings), None
    if own_sampler:
        kind = CurriculumBatches if job.has(loaders.OWN_BATCH_SAMPLER) else BatchSampler
        batches = kind(sampler=Curriculum(job.samples, share), batch_size=size, drop_last=drop_last)
    else:
        batches = DistributedBatchSampler(samples, size, shuffle=job.shuffle, drop_last=drop_last)
    loader = DataLoader(samples, batch_sampler=batches, **settings)
    return loader, batches.sampler if job.has(loaders.OWN_SAMPLER) else batches


def load(job: Job) -> Loaded:
    """The loader has no state, so a resumed run sets the epoch and skips what was trained on."""
    # The workers' seeds are drawn from NumPy's generator.
    np.random.seed(job.random_seed(dist.get_rank()))
    loader, sampler = _loader(job)
    position = f"position-{dist.get_rank()}.json"
    start, first, skipped = json.loads((job.resume_from / position).read_text()) if job.resume_from else (0, 0, 0)

    def epochs() -> Iterator[tuple[int, LoadedBatch]]:
        for epoch in count(first):
            if sampler is not None:
                sampler.set_epoch(epoch)
            # Whole epochs, as a loader that is left early sleeps. `list(loader)` would ask for a length.
            for served, batch in list(enumerate(loader, start=1)):
                draws = zip(_GENERATORS, batch["draws"].numpy().T.tolist(), strict=True) if "draws" in batch else ()
                yield served, LoadedBatch(epoch, job.workload.identify(batch["tokens"].numpy()), dict(draws))

    taken = list(islice(epochs(), skipped, skipped + job.steps - start))
    if job.save_to:
        served, last = taken[-1]
        (job.save_to / position).write_text(json.dumps([job.steps, last.epoch, served]))
    return Loaded([batch for _, batch in taken])
