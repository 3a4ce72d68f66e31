"""Sends each job to the workers of a `TorchTrainer`, where plain torch or Accelerate trains."""

from collections.abc import Callable
from typing import Any

import with_torch
from driver import Driver

from trainmatrix_kit import Cell, Job, Layout, Reading, Trained
from trainmatrix_kit.pytorch import accelerate_loop
from trainmatrix_kit.pytorch.accelerate_deepspeed import Zero2

ACCELERATED = {"accelerate": accelerate_loop.DataParallel, "accelerate-deepspeed": Zero2}


class RayAdapter:
    def __init__(self, cell: Cell, driver: Driver) -> None:
        self._cell, self._driver = cell, driver

    def layout(self, job: Job) -> Layout:
        return ACCELERATED[job.strategy].layout(job.devices) if job.strategy in ACCELERATED else Layout()

    def train(self, job: Job) -> list[Trained]:
        return self._run(job, with_torch.train, accelerate_loop.train)

    def read(self, job: Job) -> list[Reading]:
        return self._run(job, with_torch.read, accelerate_loop.read)

    def _run(self, job: Job, plain: Callable[..., Any], accelerated: Callable[..., Any]) -> list[Any]:
        if job.strategy not in ACCELERATED:
            return self._driver.call(job.devices, plain, job)
        if job.accelerator == "cpu":
            for description in self._driver.call(job.devices, prepare_cpu, job.strategy, job.precision)[0]:
                self._cell.shim(description)
        return self._driver.call(job.devices, accelerated, job, ACCELERATED[job.strategy])


def prepare_cpu(strategy: str, precision: str) -> list[str]:
    """Put the shims in place on this worker, and describe them."""
    shims: list[str] = []
    ACCELERATED[strategy].prepare_cpu(precision, shims.append)
    return shims
