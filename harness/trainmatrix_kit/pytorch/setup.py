"""A job's device, process group, optimizer, schedule and dataset, in torch's terms."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainmatrix_kit.job import Adam, AdamW, Job, Sgd
from trainmatrix_kit.ports import await_listener
from trainmatrix_kit.traits import DIRTY_MEMORY, FUSED_OPTIMIZER

#: What each precision computes in.
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OPTIMIZERS = {Sgd: torch.optim.SGD, Adam: torch.optim.Adam, AdamW: torch.optim.AdamW}


def device_of(accelerator: str) -> torch.device:
    """This rank's device, which on CUDA also becomes the current one."""
    if accelerator != "cuda":
        return torch.device(accelerator)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def await_rendezvous() -> None:
    """Call this before a framework starts the process group: torch sleeps for a second if rank 0 is not there yet."""
    if not dist.is_initialized() and int(os.environ.get("RANK", 0)) > 0:
        await_listener(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def join_ranks(accelerator: str) -> torch.device:
    """Start the default process group, over NCCL on CUDA and gloo elsewhere, and return this rank's device."""
    device = device_of(accelerator)
    if not dist.is_initialized():
        await_rendezvous()
        dist.init_process_group("nccl" if accelerator == "cuda" else "gloo")
    return device


def ddp_settings(job: Job) -> dict[str, bool]:
    """Arguments that keep DistributedDataParallel from reordering its buckets after the first step.

    Reordering changes the order of its sums, so on more than two ranks a resumed run would round differently from an
    unbroken one. `find_unused_parameters` prevents it. Only jobs that shuffle compare such runs, so all other jobs keep
    DDP's default, unless some of their parameters really go unused.
    """
    return {"find_unused_parameters": bool(job.shuffle or job.workload.branch_samples or job.unfrozen_after())}


def start_scaler(scaler: Any, job: Job) -> None:
    """Give the job's scale and growth interval to a `GradScaler` that a framework has made, if it has made one."""
    if scaler:
        start = {"scale": job.loss_scale, "growth_interval": job.growth_interval, "_growth_tracker": 0}
        scaler.load_state_dict(scaler.state_dict() | start)


def seed(job: Job, rank: int) -> None:
    torch.manual_seed(job.random_seed(rank))


def random_state(device: torch.device) -> Tensor:
    """The state of the generator that dropout draws from on this device."""
    return torch.get_rng_state() if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)


def set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        getattr(torch, device.type).set_rng_state(state, device)


@cache
def mesh(device_type: str, **sizes: int) -> "dist.DeviceMesh":
    """A device mesh with these named dimensions. Jobs share it, since its process groups are never freed."""
    return dist.init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def optimizer_settings(job: Job) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    kind = next(kind for own, kind in _OPTIMIZERS.items() if isinstance(job.optimizer, own))
    return kind, asdict(job.optimizer) | ({"fused": True} if job.has(FUSED_OPTIMIZER) else {})


def parameter_groups(job: Job, named: Iterable[tuple[str, Tensor]]) -> list[dict[str, Any]]:
    """The job's one or two groups of `model.named_parameters()`, for `optimizer_for`. Frozen tensors are among them."""
    first: list[Tensor] = []
    second: list[Tensor] = []
    for name, parameter in named:
        (second if job.in_second_group(name) else first).append(parameter)
    groups = [{"params": first}, {"params": second, **asdict(job.second_optimizer)}]
    return [group for group in groups if group["params"]]


def optimizer_for(job: Job, parameters: Iterable[Tensor] | Iterable[dict[str, Any]]) -> torch.optim.Optimizer:
    kind, settings = optimizer_settings(job)
    return kind(parameters, **settings)


def schedule_for(job: Job, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LambdaLR:
    # A lambda, since LambdaLR would put the attributes of any other callable into its state.
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: job.lr_factor(step))


class Samples(torch.utils.data.Dataset):
    """The job's dataset, for a framework's loader: `{"tokens": ..., "labels": ...}` for each sample."""

    def __init__(self, job: Job, size: int | None = None) -> None:
        data = job.dataset(size)
        self.tokens, self.labels = torch.from_numpy(data.tokens), torch.from_numpy(data.labels)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"tokens": self.tokens[index], "labels": self.labels[index]}


@contextmanager
def memory_for(job: Job) -> Iterator[None]:
    """Honours `DIRTY_MEMORY`, through the mode in which torch fills what `torch.empty` returns."""
    if not job.has(DIRTY_MEMORY):
        yield
        return
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
