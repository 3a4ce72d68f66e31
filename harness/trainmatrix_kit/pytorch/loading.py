"""The dataset, samplers and loader arguments for the traits of `test_loaders`, in torch's terms."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, IterableDataset, Sampler, get_worker_info

from trainmatrix_kit import loaders
from trainmatrix_kit.job import Job
from trainmatrix_kit.loaders import LoadedBatch
from trainmatrix_kit.pytorch.setup import Samples

_GENERATORS = ("torch", "NumPy", "Python's random")


class Augmented(Samples):
    """In a worker, each sample has `draws`: a number from each of the generators that augmentation uses."""

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if get_worker_info() is None:
            return super().__getitem__(index)
        draws = [torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()]
        # They are integers, which no framework casts to its precision.
        return super().__getitem__(index) | {"draws": torch.tensor([int(draw * 2**52) for draw in draws])}


class Stream(IterableDataset):
    """One replica's samples in order. Each worker takes its part, as torch's docs ask."""

    def __init__(self, samples: Augmented, replica: int, replicas: int) -> None:
        self.samples, self.numbers = samples, _share(range(len(samples)), replica, replicas)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        worker = get_worker_info()
        own = self.numbers[worker.id :: worker.num_workers] if worker else self.numbers
        return (self.samples[number] for number in own)


class Curriculum(Sampler[int]):
    """Each epoch has samples of its own, so the samples show which epoch `set_epoch` named."""

    def __init__(self, size: int, replica: int, replicas: int) -> None:
        self.size, self.numbers, self.epoch = size, _share(range(size), replica, replicas), 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[int]:
        return (self.epoch * self.size + number for number in self.numbers)


class CurriculumBatches(Sampler[list[int]]):
    def __init__(self, curriculum: Curriculum, batch_size: int, drop_last: bool) -> None:
        # Its name is not `sampler`, through which a framework could set the epoch behind this object's back.
        self._curriculum, self.batch_size, self.drop_last = curriculum, batch_size, drop_last

    def set_epoch(self, epoch: int) -> None:
        self._curriculum.set_epoch(epoch)

    def __len__(self) -> int:
        return len(BatchSampler(self._curriculum, self.batch_size, self.drop_last))

    def __iter__(self) -> Iterator[list[int]]:
        return iter(BatchSampler(self._curriculum, self.batch_size, self.drop_last))


def _share(numbers: range, replica: int, replicas: int) -> list[int]:
    """Filled up with the first numbers, so that all replicas have equally many."""
    return [*numbers, *numbers[: -len(numbers) % replicas]][replica::replicas]


def loader_arguments(job: Job, batch_size: int, replica: int = 0, replicas: int = 1) -> dict[str, Any]:
    """The arguments of a `DataLoader` with the job's traits.

    Give `replica` and `replicas` where the framework leaves it to a sampler or an iterable dataset of the user's to
    take its share. For any other dataset the arguments have `shuffle`, and no sampler.
    """
    own_sampler = job.has(loaders.OWN_SAMPLER) or job.has(loaders.OWN_BATCH_SAMPLER)
    samples = Augmented(job, job.samples * (loaders.MOST_EPOCHS if own_sampler else 1))
    arguments: dict[str, Any] = {
        "dataset": Stream(samples, replica, replicas) if job.has(loaders.ITERABLE) else samples,
        "num_workers": 2 * job.has(loaders.WORKERS),
        "persistent_workers": job.has(loaders.PERSISTENT_WORKERS),
    }
    curriculum, drop_last = Curriculum(job.samples, replica, replicas), job.has(loaders.DROP_LAST)
    if job.has(loaders.OWN_BATCH_SAMPLER):
        return arguments | {"batch_sampler": CurriculumBatches(curriculum, batch_size, drop_last)}
    order = {"sampler": curriculum} if own_sampler else {} if job.has(loaders.ITERABLE) else {"shuffle": job.shuffle}
    return arguments | order | {"batch_size": batch_size, "drop_last": drop_last}


def loaded_batch(job: Job, epoch: int, batch: Mapping[str, Tensor]) -> LoadedBatch:
    draws = dict(zip(_GENERATORS, batch["draws"].T.tolist(), strict=True)) if "draws" in batch else {}
    return LoadedBatch(epoch, job.workload.identify(batch["tokens"].cpu().numpy()), draws)
