"""The data of a job that the Trainer trains."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from trainmatrix_kit import Job, pytorch
from trainmatrix_kit.workloads import IGNORE


class ResumableLoader(DataLoader):
    """A loader with `state_dict` and `load_state_dict`, which the Trainer needs to resume mid-epoch.

    It also adds to each micro-batch the number of labels that this rank has in the whole step.
    """

    def __init__(self, *args: Any, accumulation: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.accumulation = accumulation
        self._state = {"served": 0, "generator": self.generator.get_state()}

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        self.generator.set_state(self._state["generator"])
        batches = list(super().__iter__())
        for index, batch in islice(enumerate(batches), self._state["served"], None):
            window = batches[index - index % self.accumulation :][: self.accumulation]
            self._state["served"] = index + 1
            if index + 1 == len(batches):
                self._state = {"served": 0, "generator": self.generator.get_state()}
            yield batch | {"labels_in_step": sum((other["labels"] != IGNORE).sum() for other in window)}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = dict(state)


def training_loader(job: Job) -> ResumableLoader:
    samples = pytorch.Samples(job)
    # The sampler that the Trainer adds for training always shuffles, whatever the loader says.
    in_order = job.strategy == "trainer-ddp" and not job.shuffle
    return ResumableLoader(
        samples,
        batch_size=job.batch_size // job.devices,
        shuffle=job.shuffle,
        sampler=DistributedSampler(samples, shuffle=False) if in_order else None,
        generator=torch.Generator().manual_seed(job.seed),
        accumulation=job.accumulation,
    )


def validation_loader(job: Job) -> DataLoader:
    """Each rank gets its share in two batches, which have different numbers of labels."""
    size = len(job.evaluation_batch().tokens)
    return DataLoader(pytorch.Samples(job, size), batch_size=size // job.devices // 2, generator=torch.Generator())


class Data(LightningDataModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def train_dataloader(self) -> ResumableLoader:
        return training_loader(self.job)

    def val_dataloader(self) -> DataLoader:
        return validation_loader(self.job)
