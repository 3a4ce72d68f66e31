"""What Fabric and the Trainer both leave to their user: seeds, random states, the optimizer and DDP's arguments."""

import os
from typing import Any

import lightning
import options
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer

from trainmatrix_kit import Holding, pytorch
from trainmatrix_kit.job import Job
from trainmatrix_kit.pytorch import random_state, seed, set_random_state

PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def seed_rank(job: Job, rank: int) -> None:
    """Lightning's samplers shuffle by the seed that all ranks share, and dropout draws from each rank's own."""
    lightning.seed_everything(job.seed % 2**32)
    seed(job, rank)


def random_states(owner: Any) -> Tensor:
    """A row for each rank, as Lightning's checkpoints hold no generator. `owner` is a Fabric or a LightningModule."""
    state = random_state(owner.device)
    return owner.all_gather(state.to(owner.device)).reshape(-1, len(state)).cpu()


def restore_random_state(owner: Any, states: Tensor) -> None:
    if owner.global_rank < len(states):
        set_random_state(owner.device, states[owner.global_rank].cpu().clone())


def optimizer_for(job: Job, groups: list[dict[str, Any]]) -> Any:
    if not job.has(options.ZERO):
        return pytorch.optimizer_for(job, groups)
    kind, settings = pytorch.optimizer_settings(job)
    return ZeroRedundancyOptimizer(groups, kind, **settings)


def optimizer_holding(optimizer: Any) -> Holding:
    local = optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer
    return pytorch.holding(pytorch.optimizer_state(local))


def ddp_arguments(job: Job) -> dict[str, Any]:
    toggled = {"find_unused_parameters": True} if job.has(options.TOGGLING) else {}
    return pytorch.ddp_settings(job) | toggled | job.options.get("ddp", {})


def placement(job: Job) -> dict[str, int]:
    """Lightning counts the devices of one node."""
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    return {"devices": job.devices // nodes, "num_nodes": nodes}
