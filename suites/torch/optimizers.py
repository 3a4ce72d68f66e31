"""torch's optimizers and schedules, with a job's options."""

from collections.abc import Callable
from typing import Any

import options
import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from trainmatrix_kit import Job, pytorch

_SCHEDULERS: dict[str, Callable[[Optimizer], lr_scheduler.LRScheduler]] = {
    "SequentialLR": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, T_max=3)],
        milestones=[2],
    ),
    "CosineAnnealingLR": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, T_max=5),
    "LinearLR": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.4, total_iters=3),
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer,
        max_lr=[float(group["lr"]) for group in optimizer.param_groups],
        total_steps=8,
        pct_start=0.25,
        div_factor=4,
        final_div_factor=2,
        cycle_momentum=False,
    ),
    "ChainedScheduler": lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)]
    ),
    "CosineAnnealingWarmRestarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=3),
}


def optimizer_for(job: Job, module: nn.Module, build: Callable[..., Optimizer] | None = None) -> Optimizer:
    """`build` takes the groups, the optimizer's class and its settings, as `ZeroRedundancyOptimizer` does."""
    kind, settings = pytorch.optimizer_settings(job)
    settings |= job.options.get("optimizer", {})
    if job.has(options.DECOUPLED):
        kind = torch.optim.Adam
    groups: list[dict[str, Any]] = pytorch.parameter_groups(job, module.named_parameters())
    if job.has(options.TENSOR_RATE):
        for group in groups:
            group["lr"] = torch.tensor(group.get("lr", settings["lr"]))
    later = groups.pop() if job.has(options.ADDED_GROUP) else None
    optimizer = build(groups, kind, **settings) if build else kind(groups, **settings)
    if later:
        optimizer.add_param_group(later)
    return optimizer


def scheduler_for(job: Job, optimizer: Optimizer) -> lr_scheduler.LRScheduler:
    name = job.options.get("scheduler")
    return _SCHEDULERS[name](optimizer) if name else pytorch.schedule_for(job, optimizer)
