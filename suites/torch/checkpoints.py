"""The ways in which people save and load a model with its optimizer."""

from concurrent.futures import Future
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.optim import ZeroRedundancyOptimizer


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


class Plain:
    """The objects' own state dicts, which rank 0 writes into one file."""

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.module, self.optimizer = module, optimizer

    def state(self) -> dict[str, Any]:
        if isinstance(self.optimizer, ZeroRedundancyOptimizer):
            self.optimizer.consolidate_state_dict(to=0)
        return {} if own_rank() else {"model": self.module.state_dict(), "optimizer": self.optimizer.state_dict()}

    def save(self, folder: Path) -> None:
        state = self.state()
        if own_rank() == 0:
            torch.save(state, folder / "all.pt")

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "all.pt", map_location="cpu")
        self.module.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def wait(self) -> bool:
        """Returns whether a save had been left to finish in the background."""
        return False


class Full(Plain):
    """The whole tensors of `get_state_dict`, in one file."""

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer, options: StateDictOptions) -> None:
        super().__init__(module, optimizer)
        self.saving = replace(options, broadcast_from_rank0=False)
        self.loading = replace(options, cpu_offload=False, strict=not options.ignore_frozen_params)

    def state(self, options: StateDictOptions | None = None) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.module, self.optimizer, options=options or self.saving)
        return {"model": model, "optimizer": optimizer}

    def load(self, folder: Path) -> None:
        reads = own_rank() == 0 or not self.loading.broadcast_from_rank0
        state = torch.load(folder / "all.pt", map_location="cpu") if reads else {"model": {}, "optimizer": {}}
        set_model_state_dict(self.module, state["model"], options=self.loading)
        set_optimizer_state_dict(self.module, self.optimizer, state["optimizer"], options=self.loading)


class Distributed(Full):
    """A distributed checkpoint, to which each rank adds what it holds."""

    planner: dcp.LoadPlanner | None = None

    def save(self, folder: Path) -> None:
        dcp.save(self.state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        state = self.state(self.loading)
        dcp.load(state, checkpoint_id=folder, planner=self.planner)
        set_state_dict(
            self.module,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=self.loading,
        )


class Asynchronous(Distributed):
    pending: Future[object] | None = None
    #: If true, a `FileSystemWriter` copies the state before training goes on, and not the default stager.
    writer_stages = False

    def save(self, folder: Path) -> None:
        self.wait()
        place = {"storage_writer": dcp.FileSystemWriter(folder)} if self.writer_stages else {"checkpoint_id": folder}
        self.pending = dcp.async_save(self.state(), **place, process_group=_background_group())

    def wait(self) -> bool:
        if self.pending:
            self.pending.result()
        return self.pending is not None


@cache
def _background_group() -> dist.ProcessGroup | None:
    """The writing thread's collectives must not mix with those of training."""
    return dist.new_group(backend="gloo") if dist.is_initialized() else None
