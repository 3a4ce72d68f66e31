"""What Fabric and the Trainer alike leave to their user: seeds and the first loss scale."""

from typing import Any

import lightning
import torch
from torch import Tensor

from trainmatrix_kit.job import Job
from trainmatrix_kit.pytorch import seed

PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def seed_rank(job: Job, rank: int) -> None:
    """Lightning's samplers shuffle by the seed that all ranks share, and dropout draws from each rank's own."""
    lightning.seed_everything(job.seed % 2**32)
    seed(job, rank)


def start_scaler(precision: Any, job: Job) -> Any:
    """The precision plugin's own scaler, if it has one, set to where the job starts."""
    if scaler := getattr(precision, "scaler", None):
        start = {"scale": job.loss_scale, "growth_interval": job.growth_interval, "_growth_tracker": 0}
        scaler.load_state_dict(scaler.state_dict() | start)
    return scaler


def random_states(owner: Any) -> Tensor:
    """A row for each rank, as Lightning's checkpoints hold no generator. `owner` is a Fabric or a LightningModule."""
    device = owner.device
    state = torch.get_rng_state() if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)
    return owner.all_gather(state.to(device)).reshape(-1, len(state)).cpu()


def restore_random_state(owner: Any, states: Tensor) -> None:
    device, state = owner.device, states[owner.global_rank % len(states)].cpu().clone()
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        getattr(torch, device.type).set_rng_state(state, device)
