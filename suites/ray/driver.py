"""Runs functions on the workers of a `TorchTrainer`, on a Ray instance that is started when first needed."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import instance
from patches import LoopbackTorchConfig
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from worker_group import WorkerGroup

from trainmatrix_kit import Cell

T = TypeVar("T")


class RayDriver:
    """One fit runs at a time, as it may need all of the cell's GPUs."""

    def __init__(self, cell: Cell, folder: Path, launcher: str | None) -> None:
        self._cell, self._folder, self._launcher = cell, folder, launcher
        self._gpus = cell.accelerator == "cuda"
        self._instance = ExitStack()
        self._nodes = 0
        self._group: WorkerGroup | None = None

    @property
    def forks(self) -> bool:
        """Whether new workers are forks, which have nothing left to import."""
        return self._launcher is not None

    def call(self, workers: int, function: Callable[..., T], *arguments: object) -> list[T]:
        """What `function` returns on each worker, by rank. Calls with the same number of workers share a fit."""
        if self._group is None or self._group.size != workers:
            self._prepare_for_fit(nodes=1)
            self._group = WorkerGroup(workers, self._folder, partial(self._fit, workers))
        try:
            return self._group.call(function, *arguments)
        except Exception:
            group, self._group = self._group, None
            if isinstance(group.close(), TimeoutError):
                self.close()
            raise

    def fit(self, function: Callable[..., None], config: dict[str, Any], *, nodes: int = 1) -> Any:
        """The `Result` of a fit of its own, with a worker for each of the cell's devices."""
        self._prepare_for_fit(nodes)
        return self._fit(self._cell.devices, function, config)

    def close(self) -> None:
        self._nodes = 0
        with self._instance:
            self.end_fit()

    def end_fit(self) -> None:
        group, self._group = self._group, None
        if group and (failure := group.close()):
            raise failure

    def _prepare_for_fit(self, nodes: int) -> None:
        self.end_fit()
        if nodes != self._nodes:
            self.close()
            self._instance.enter_context(
                instance.running(
                    nodes=nodes,
                    devices=self._cell.devices,
                    gpus=self._gpus,
                    folder=self._folder,
                    launcher=self._launcher,
                )
            )
            self._nodes = nodes

    def _fit(self, workers: int, function: Callable[..., None], config: dict[str, Any]) -> Any:
        trainer = TorchTrainer(
            function,
            train_loop_config=config,
            torch_config=LoopbackTorchConfig(),
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=self._gpus),
            run_config=RunConfig(storage_path=tempfile.mkdtemp(dir=self._folder)),
        )
        return trainer.fit()
