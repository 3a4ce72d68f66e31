"""Lightning's two ways to train: a loop of one's own with Fabric, and the Trainer."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import loading
import offers
import with_fabric
import with_trainer
from lightning import Fabric
from spawned import SpawnedRanks

from trainmatrix_kit.adapter import Layout, Reading, Trained
from trainmatrix_kit.cell import Cell
from trainmatrix_kit.job import Job
from trainmatrix_kit.loaders import Loaded
from trainmatrix_kit.pytorch import await_rendezvous

T = TypeVar("T")

#: The precision and device count of the `ddp-spawn` cell whose ranks are new interpreters. Every GPU has fp16.
_COLD = ("fp16", 2)


class _Offering:
    offer = staticmethod(offers.for_training)
    loader_offer = staticmethod(offers.for_loading)


class FabricAdapter(_Offering, ExitStack):
    """A context manager that ends the ranks it has spawned when it exits."""

    def __init__(self, cell: Cell) -> None:
        super().__init__()
        self._cell = cell
        self._spawned: dict[int, SpawnedRanks] = {}

    def train(self, job: Job) -> list[Trained]:
        return self.launch(with_fabric.train, job)

    def read(self, job: Job) -> list[Reading]:
        return self.launch(with_fabric.read, job)

    def load(self, job: Job) -> list[Loaded]:
        return self.launch(loading.with_fabric, job)

    def layout(self, job: Job) -> Layout:
        shards = job.devices if job.strategy == "fsdp" else 1
        return Layout(parameter_shards=shards, gradient_shards=shards, optimizer_shards=shards)

    def launch(self, function: Callable[[Fabric, Job], T], job: Job) -> list[T]:
        """What `function` returns on this rank, or with `ddp-spawn` on each of the ranks."""
        if job.strategy != "ddp-spawn":
            await_rendezvous()
            return [with_fabric.fabric_for(job).launch(function, job)]
        if job.devices not in self._spawned or self._spawned[job.devices].ended:
            python = self._cell.python_for("ddp_spawn", cold=(job.precision, self._cell.devices) == _COLD)
            ranks = SpawnedRanks(with_fabric.fabric_for(job), job.devices, python)
            self._spawned[job.devices] = self.enter_context(ranks)
        return self._spawned[job.devices].call(function, job)


class TrainerAdapter(_Offering):
    def train(self, job: Job) -> Trained:
        await_rendezvous()
        return with_trainer.train(job)

    def read(self, job: Job) -> Reading:
        await_rendezvous()
        return with_trainer.read(job)

    def load(self, job: Job) -> Loaded:
        await_rendezvous()
        return loading.with_trainer(job)
