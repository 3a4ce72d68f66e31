"""A plain torch training loop. What differs between strategies is in their classes."""

from pathlib import Path

import optimizers
import options
import torch
import torch.distributed as dist
from experts import Expert
from loading import load, loader_offer
from offers import offer
from pipeline import Pipeline
from sharding import Fsdp, Fsdp2, Hsdp
from strategies import Ddp, Single, Zero1
from tensor_parallel import Fsdp2TensorParallel, TensorParallel
from torch.utils.data import DataLoader, DistributedSampler

from trainmatrix_kit import Job, Layout, Reading, Trained, pytorch, traits

__all__ = ["layout", "load", "loader_offer", "offer", "read", "train"]

STRATEGIES: dict[str, type[Single]] = {
    "single": Single,
    "ddp": Ddp,
    "zero1": Zero1,
    "fsdp": Fsdp,
    "fsdp2": Fsdp2,
    "hsdp": Hsdp,
    "tp": TensorParallel,
    "fsdp2-tp": Fsdp2TensorParallel,
    "pipeline": Pipeline,
    "expert": Expert,
}


def layout(job: Job) -> Layout:
    return STRATEGIES[job.strategy].layout(job.devices)


def train(job: Job) -> Trained:
    with pytorch.memory_for(job):
        return _train(job)


def _train(job: Job) -> Trained:
    device = pytorch.device_of(job.accelerator) if job.strategy == "single" else pytorch.join_ranks(job.accelerator)
    if job.precision == "tf32":
        torch.set_float32_matmul_precision("high")
    strategy = STRATEGIES[job.strategy](job, device)
    optimizer, scaler, checkpoint = strategy.optimizer, strategy.scaler, strategy.checkpoint
    scheduler = optimizers.scheduler_for(job, optimizer)
    pytorch.seed(job, strategy.random_stream)

    def save(folder: Path, steps: int) -> None:
        checkpoint.save(folder)
        state = {"scheduler": scheduler.state_dict(), "scaler": scaler.state_dict(), "step": steps}
        torch.save({**state, "random": pytorch.random_state(device)}, _file_of(strategy.rank, folder))

    events = pytorch.Events(
        job=job,
        model=strategy.model,
        wrapped=strategy.module,
        save=save,
        read=lambda: checkpoint.state().values(),
        forward=strategy.logits,
    )
    start = 0
    if job.resume_from:
        checkpoint.load(job.resume_from)
        state = torch.load(_file_of(0, job.resume_from))
        scheduler.load_state_dict(state["scheduler"])
        scaler.load_state_dict(state["scaler"])
        start = state["step"]
        if (own := _file_of(strategy.random_stream, job.resume_from)).exists():
            pytorch.set_random_state(device, torch.load(own)["random"])

    losses, norms, scales, rates = [], [], [], []
    for step in job.schedule(strategy.replica, strategy.replicas, start):
        optimizer.zero_grad(set_to_none=not job.has(options.ZEROED))
        losses += strategy.backward(step, events)
        if job.clip:
            scaler.unscale_(optimizer)
            norms.append(float(strategy.clip(job.clip)))
        rates.append(float(optimizer.param_groups[0]["lr"]))
        gradients = pytorch.holding(parameter.grad for parameter in strategy.module.parameters())
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if scaler.is_enabled():
            scales.append(scaler.get_scale())

    if job.save_to:
        save(job.save_to, job.steps)
    if checkpoint.wait():
        strategy.model.witness.observed.add(traits.ASYNCHRONOUS_SAVES.name)

    evidence = pytorch.evidence(
        strategy.model.witness,
        parameters=pytorch.holding(strategy.module.parameters()),
        optimizer=pytorch.holding(strategy.optimizer_state()),
        gradients=gradients,
    )
    return Trained(
        weights={name.replace("_checkpoint_wrapped_module.", ""): value for name, value in strategy.weights().items()},
        losses=losses,
        gradient_norms=norms,
        loss_scales=scales,
        learning_rates=rates,
        samples=strategy.model.witness.samples,
        evaluations=events.evaluations,
        evidence=evidence,
    )


def _file_of(rank: int, checkpoint: Path) -> Path:
    return checkpoint / f"rank-{rank}.pt"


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
