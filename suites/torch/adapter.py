"""A plain torch training loop. What differs between strategies is in strategies.py."""

from pathlib import Path

import torch
import torch.distributed as dist
from pipeline import Pipeline
from strategies import Ddp, Fsdp, Fsdp2, Hsdp, Single, TensorParallel, Zero1
from torch.utils.data import DataLoader, DistributedSampler

from trainmatrix_kit import Job, Layout, Offer, Reading, Trained, pytorch, traits

STRATEGIES: dict[str, type[Single]] = {
    "single": Single,
    "ddp": Ddp,
    "zero1": Zero1,
    "fsdp": Fsdp,
    "fsdp2": Fsdp2,
    "hsdp": Hsdp,
    "tp": TensorParallel,
    "pipeline": Pipeline,
}


def layout(job: Job) -> Layout:
    return STRATEGIES[job.strategy].layout(job.devices)


def offer(job: Job) -> Offer:
    return Offer(traits=traits.COMMON, declined={traits.ASYNCHRONOUS_SAVES: "this loop saves synchronously"})


def train(job: Job) -> Trained:
    device = pytorch.device_of(job.accelerator) if job.strategy == "single" else pytorch.join_ranks(job.accelerator)
    if job.precision == "tf32":
        torch.set_float32_matmul_precision("high")
    strategy = STRATEGIES[job.strategy](job, device)
    optimizer, scaler = strategy.optimizer, strategy.scaler
    scheduler = pytorch.schedule_for(job, optimizer)
    pytorch.seed(job, strategy.random_stream)

    start = 0
    if job.resume_from:
        strategy.load(job.resume_from)
        state = torch.load(_own_file(job.resume_from))
        scheduler.load_state_dict(state["scheduler"])
        scaler.load_state_dict(state["scaler"])
        pytorch.set_random_state(device, state["random"])
        start = state["step"]

    def save(folder: Path, steps: int) -> None:
        strategy.save(folder)
        state = {"scheduler": scheduler.state_dict(), "scaler": scaler.state_dict(), "step": steps}
        torch.save({**state, "random": pytorch.random_state(device)}, _own_file(folder))

    events = pytorch.Events(
        job=job,
        model=strategy.model,
        wrapped=strategy.module,
        save=save,
        read=strategy.state_dicts,
        forward=strategy.logits,
    )
    losses, norms, scales, rates = [], [], [], []
    for step in job.schedule(strategy.replica, strategy.replicas, start):
        optimizer.zero_grad()
        losses += strategy.backward(step, events)
        if job.clip:
            scaler.unscale_(optimizer)
            norms.append(float(strategy.clip(job.clip)))
        rates.append(optimizer.param_groups[0]["lr"])
        gradients = pytorch.holding(parameter.grad for parameter in strategy.module.parameters())
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if scaler.is_enabled():
            scales.append(scaler.get_scale())

    if job.save_to:
        save(job.save_to, job.steps)

    evidence = pytorch.evidence(
        strategy.model.witness,
        parameters=pytorch.holding(strategy.module.parameters()),
        optimizer=pytorch.holding(strategy.optimizer_state()),
        gradients=gradients,
    )
    return Trained(
        weights=strategy.weights(),
        losses=losses,
        gradient_norms=norms,
        loss_scales=scales,
        learning_rates=rates,
        samples=strategy.model.witness.samples,
        evaluations=events.evaluations,
        evidence=evidence,
    )


def _own_file(checkpoint: Path) -> Path:
    return checkpoint / f"rank-{dist.get_rank() if dist.is_initialized() else 0}.pt"


def read(job: Job) -> Reading:
    """torch has a distributed sampler, but no API that gathers evaluation results."""
    rank = 0
    if job.strategy != "single":
        pytorch.join_ranks(job.accelerator)
        rank = dist.get_rank()
    replicas = layout(job).replicas or job.devices
    replica, position = divmod(rank, job.devices // replicas)
    if position:
        return Reading(epochs=[])
    dataset = pytorch.Samples(job)
    sampler = DistributedSampler(dataset, num_replicas=replicas, rank=replica, seed=job.seed)
    loader = DataLoader(dataset, batch_size=job.batch_size // replicas, sampler=sampler)
    epochs = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        epochs.append([sample for batch in loader for sample in job.workload.identify(batch["tokens"].numpy())])
    return Reading(epochs=epochs)
