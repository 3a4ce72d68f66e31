"""Sends each job to the workers of a `TorchTrainer`, where plain torch or Accelerate trains."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import loading
import options
import with_torch
from driver import RayDriver

from trainmatrix_kit import Cell, Job, Layout, Offer, Reading, Trained, traits
from trainmatrix_kit.loaders import Loaded


class RayAdapter:
    def __init__(self, cell: Cell, driver: RayDriver) -> None:
        self._cell, self._driver = cell, driver

    def layout(self, job: Job) -> Layout:
        return Layout() if job.strategy == "ddp" else _accelerated(job.strategy).layout(job.devices)

    def offer(self, job: Job) -> Offer:
        offer = options.offer(job) if job.strategy == "ddp" else _accelerated(job.strategy).offer(job)
        declined = dict(offer.declined)
        if job.strategy == "ddp" and job.precision != "fp32" and not self._cell.thorough:
            waits = "each report waits for Ray's controller, so without --thorough only fp32 cells save mid-run"
            declined |= {traits.SAVE_FIRST: waits, traits.SAVES: waits}
        if job.devices == 1:
            declined[traits.NEW_PROCESSES] = "on one device the check would start a second Ray instance"
        elif not (self._driver.forks or self._cell.thorough):
            slow = "each new worker imports the frameworks anew in this cell, so only --thorough starts more"
            declined |= {traits.NEW_PROCESSES: slow, traits.MORE_DEVICES: slow}
        return replace(offer, declined=declined)

    def train(self, job: Job) -> list[Trained]:
        if job.resume_from and job.has(traits.NEW_PROCESSES):
            self._driver.end_fit()
        if job.strategy == "ddp":
            return self._driver.call(job.devices, with_torch.train, job)
        from trainmatrix_kit.frameworks.accelerate_loop import train

        return self._through_accelerate(train, job)

    def read(self, job: Job) -> list[Reading]:
        if job.strategy == "ddp":
            return self._driver.call(job.devices, with_torch.read, job)
        from trainmatrix_kit.frameworks.accelerate_loop import read

        return self._through_accelerate(read, job)

    def loader_offer(self, job: Job) -> Offer:
        """Accelerate's loaders have nothing of Ray's in them, and are left to the accelerate suite."""
        return loading.offer(job) if job.strategy == "ddp" else Offer(traits=())

    def load(self, job: Job) -> list[Loaded]:
        return self._driver.call(job.devices, loading.load, job)

    def _through_accelerate(self, function: Callable[..., Any], job: Job) -> list[Any]:
        if job.accelerator == "cpu":
            for description in self._driver.call(job.devices, prepare_cpu, job.strategy, job.precision)[0]:
                self._cell.shim(description)
        return self._driver.call(job.devices, function, job, _accelerated(job.strategy))


def _accelerated(strategy: str) -> Any:
    """Each strategy imports only the frameworks that it uses, so that it runs where the others are not installed."""
    if strategy == "accelerate-deepspeed":
        from trainmatrix_kit.frameworks.accelerate_deepspeed import Zero2

        return Zero2
    from trainmatrix_kit.frameworks.accelerate_loop import DataParallel

    return DataParallel


def prepare_cpu(strategy: str, precision: str) -> list[str]:
    """Put the shims in place on this worker, and describe them."""
    shims: list[str] = []
    _accelerated(strategy).prepare_cpu(precision, shims.append)
    return shims
