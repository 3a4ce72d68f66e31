"""The workload in a training loop of one's own, with Fabric."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import options
import shims
import torch
from lightning import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy, FSDPStrategy
from state import (
    PRECISIONS,
    ddp_arguments,
    optimizer_for,
    optimizer_holding,
    placement,
    random_states,
    restore_random_state,
    seed_rank,
)
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader

from trainmatrix_kit import pytorch
from trainmatrix_kit.adapter import Reading, Trained
from trainmatrix_kit.job import Job
from trainmatrix_kit.workloads import IGNORE, Weights

_WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.")


def fabric_for(job: Job) -> Fabric:
    precision, on_cpu = PRECISIONS[job.precision], job.accelerator == "cpu"
    settings: dict[str, Any] = {"precision": precision}
    if job.strategy == "fsdp":
        fsdp = {"auto_wrap_policy": {pytorch.Block}, **job.options.get("fsdp", {})}
        strategy = (shims.CpuFSDPStrategy if on_cpu else FSDPStrategy)(**fsdp)
        if on_cpu:
            settings = {"plugins": shims.CpuFSDPPrecision(precision)}
    else:
        start_method = "spawn" if job.strategy == "ddp-spawn" else "popen"
        # One spawned Fabric serves all of a cell's jobs, so it gets the settings of those that shuffle.
        ddp = ddp_arguments(replace(job, shuffle=True) if start_method == "spawn" else job)
        if start_method == "spawn":
            # The environment is given explicitly, as Fabric's detection can fail: see `test_finds_no_cluster`.
            ddp["cluster_environment"] = LightningEnvironment()
        strategy = "auto" if job.strategy == "single" else DDPStrategy(start_method=start_method, **ddp)
        if shims.needs_plugin(job):
            settings = {"plugins": MixedPrecision(precision, "cpu")}
    return Fabric(accelerator=job.accelerator, strategy=strategy, **placement(job), **settings)


def train(fabric: Fabric, job: Job) -> Trained:
    seed_rank(job, fabric.global_rank)
    with fabric.init_module() if job.has(options.INIT_MODULE) else nullcontext():
        transformer = pytorch.Transformer(job)
    model, optimizer, schedule = _set_up(fabric, job, transformer)
    precision = fabric.strategy.precision
    scaler = getattr(precision, "scaler", None)
    pytorch.start_scaler(scaler, job)

    state = {"model": model, "optimizer": optimizer}
    others = {"schedule": schedule, "precision": precision}
    start = 0
    if job.resume_from:
        in_place = job.has(options.LOAD_IN_PLACE)
        rest = fabric.load(job.resume_from / "checkpoint", state | (others if in_place else {}))
        # Otherwise restored by hand, because Fabric skips other objects in a sharded checkpoint: see
        # `test_checkpoint_restores_objects`.
        if not in_place:
            schedule.load_state_dict(rest["schedule"])
            precision.load_state_dict(rest["precision"])
        restore_random_state(fabric, rest["random"])
        start = rest["step"]

    def save(folder: Path, steps: int) -> None:
        fabric.save(folder / "checkpoint", state | others | {"random": random_states(fabric), "step": steps})

    events = pytorch.Events(
        job=job,
        model=transformer,
        wrapped=model,
        save=save,
        read=lambda: (model.state_dict(), optimizer.state_dict()),
        forward=lambda tokens: model(fabric.to_device(tokens)),
    )
    losses, norms, scales, rates, gradients = [], [], [], [], None
    # Fabric's loader counts its epochs itself and saves no position, so a resumed run skips what was trained on.
    for step, window in islice(enumerate(_windows(_loader(fabric, job), job.accumulation)), start, job.steps):
        labels = fabric.all_reduce(sum((batch["labels"] != IGNORE).sum() for batch in window), reduce_op="sum")
        total = torch.zeros((), device=fabric.device)
        for index, batch in enumerate(window):
            events.before(step, index)
            unsynced = batch is not window[-1] and not job.has(options.SYNC_EACH_BATCH)
            with fabric.no_backward_sync(model, enabled=unsynced):
                with fabric.autocast() if job.has(options.LOSS_IN_AUTOCAST) else nullcontext():
                    loss = pytorch.loss_sum(model(batch["tokens"]), batch["labels"]) / labels
                # Gradients are averaged over the ranks, and this loss is to be summed over them.
                fabric.backward(loss * fabric.world_size)
            total += loss.detach()
        if job.clip:
            norms.append(float(fabric.clip_gradients(model, optimizer, max_norm=job.clip, error_if_nonfinite=False)))
        gradients = pytorch.holding(parameter.grad for parameter in model.parameters())
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        optimizer.zero_grad(set_to_none=not job.has(options.KEPT_GRADIENTS))
        schedule.step()
        losses.append(float(fabric.all_reduce(total, reduce_op="sum")))
        if scaler:
            scales.append(scaler.get_scale())

    if job.save_to:
        save(job.save_to, job.steps)
    evidence = pytorch.evidence(
        transformer.witness,
        parameters=pytorch.holding(model.parameters()),
        optimizer=optimizer_holding(optimizer.optimizer),
        gradients=gradients,
    )
    return Trained(
        weights=_weights(model, transformer, sharded=job.strategy == "fsdp"),
        losses=losses,
        evidence=evidence,
        gradient_norms=norms,
        loss_scales=scales,
        learning_rates=rates,
        samples=transformer.witness.samples,
        evaluations=events.evaluations,
    )


def _set_up(fabric: Fabric, job: Job, transformer: pytorch.Transformer) -> tuple[Any, Any, Any]:
    jointly = job.has(options.JOINT_SETUP)
    model = transformer if jointly else fabric.setup_module(transformer)
    optimizer = optimizer_for(job, pytorch.parameter_groups(job, model.named_parameters()))
    schedule = pytorch.schedule_for(job, optimizer)
    model, optimizer = fabric.setup(model, optimizer) if jointly else (model, fabric.setup_optimizers(optimizer))
    return model, optimizer, schedule


def read(fabric: Fabric, job: Job) -> Reading:
    """Fabric has no evaluation loop, and its `all_gather` makes no claim to drop a sampler's padding."""
    seed_rank(job, fabric.global_rank)
    loader = _loader(fabric, job)
    epochs = [
        [sample for batch in loader for sample in job.workload.identify(batch["tokens"].cpu().numpy())]
        for _ in range(2)
    ]
    return Reading(epochs=epochs)


def _loader(fabric: Fabric, job: Job) -> Any:
    # The loader needs its own generator. Otherwise starting an epoch would draw from the one that dropout uses.
    generator = torch.Generator().manual_seed(job.seed)
    size = job.batch_size // fabric.world_size
    return fabric.setup_dataloaders(DataLoader(pytorch.Samples(job), size, shuffle=job.shuffle, generator=generator))


def _windows(loader: Any, size: int) -> Iterator[list[dict[str, Tensor]]]:
    """The micro-batches of each step, epoch after epoch."""
    while True:
        batches = iter(loader)
        while window := list(islice(batches, size)):
            yield window


def _weights(model: Any, transformer: pytorch.Transformer, *, sharded: bool) -> Weights:
    with FullyShardedDataParallel.summon_full_params(model, writeback=False) if sharded else nullcontext():
        return pytorch.arrays({_WRAPPERS.sub("", name): value for name, value in transformer.named_parameters()})
