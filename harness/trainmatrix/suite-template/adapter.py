"""Trains trainmatrix's workload with torch's DistributedDataParallel. Put your own library in its place.

The checks call `train` and `read` on every rank, and compare what comes back with a float64 reference.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from trainmatrix_kit import Job, Offer, Reading, Trained, pytorch, traits


def offer(job: Job) -> Offer:
    """What `train` honours beyond the standard job. `test_combinations` trains these in many combinations."""
    events = [traits.SAVE_FIRST, traits.SAVES, traits.EVALUATION, traits.EVALUATION_IN_WINDOW, traits.STATE_READ]
    return Offer(traits=[*traits.TRAINING, *traits.MODELS, *events, traits.RESUME, traits.WIDE])


def train(job: Job) -> Trained:
    device = pytorch.join_ranks(job.accelerator)
    rank = dist.get_rank()
    pytorch.seed(job, rank)
    model = pytorch.Transformer(job).to(device)
    parallel = DistributedDataParallel(model, **pytorch.ddp_settings(job))
    optimizer = pytorch.optimizer_for(job, pytorch.parameter_groups(job, model.named_parameters()))
    scheduler = pytorch.schedule_for(job, optimizer)
    scaler = torch.amp.GradScaler(
        device.type, init_scale=job.loss_scale, growth_interval=job.growth_interval, enabled=job.precision == "fp16"
    )
    stateful = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}

    start = 0
    if job.resume_from:
        checkpoint = torch.load(job.resume_from / f"rank-{rank}.pt", map_location="cpu")
        for name, part in stateful.items():
            part.load_state_dict(checkpoint[name])
        pytorch.set_random_state(device, checkpoint["random"])
        start = checkpoint["step"]

    def save(folder: Path, steps: int) -> None:
        checkpoint = {name: part.state_dict() for name, part in stateful.items()}
        torch.save(checkpoint | {"random": pytorch.random_state(device), "step": steps}, folder / f"rank-{rank}.pt")

    def forward(tokens: torch.Tensor) -> torch.Tensor:
        dtype = pytorch.DTYPES[job.precision]
        with torch.autocast(device.type, dtype=dtype, enabled=dtype != torch.float32):
            return parallel(tokens.to(device))

    def state_dicts() -> list[dict[str, object]]:
        return [part.state_dict() for part in stateful.values()]

    events = pytorch.Events(job=job, model=model, wrapped=parallel, save=save, read=state_dicts, forward=forward)
    losses, norms, scales, rates = [], [], [], []
    for step in job.schedule(rank, job.devices, start):
        optimizer.zero_grad()
        total = torch.zeros((), device=device)
        for position, batch in enumerate(step.batches):
            events.before(step.index, position)
            logits = forward(torch.from_numpy(batch.tokens))
            loss = pytorch.loss_sum(logits, torch.from_numpy(batch.labels).to(device)) / step.labels
            # The ranks' losses are parts of a sum, and DistributedDataParallel averages their gradients.
            scaler.scale(loss * job.devices).backward()
            total += loss.detach()
        if job.clip:
            scaler.unscale_(optimizer)
            norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)))
        rates.append(optimizer.param_groups[0]["lr"])
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        dist.all_reduce(total)
        losses.append(total.item())
        if scaler.is_enabled():
            scales.append(scaler.get_scale())

    if job.save_to:
        save(job.save_to, job.steps)

    return Trained(
        weights=pytorch.arrays(model.named_parameters()),
        losses=losses,
        gradient_norms=norms,
        loss_scales=scales,
        learning_rates=rates,
        evaluations=events.evaluations,
        samples=model.witness.samples,
        evidence=pytorch.evidence(
            model.witness,
            parameters=pytorch.holding(model.parameters()),
            optimizer=pytorch.holding(pytorch.optimizer_state(optimizer)),
        ),
    )


def read(job: Job) -> Reading:
    """The samples that this rank's loader yields in two epochs. Delete this if your library has no loader."""
    pytorch.join_ranks(job.accelerator)
    dataset = pytorch.Samples(job)
    sampler = DistributedSampler(dataset, seed=job.seed)
    loader = DataLoader(dataset, batch_size=job.batch_size // job.devices, sampler=sampler)
    epochs = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        epochs.append([sample for batch in loader for sample in job.workload.identify(batch["tokens"].numpy())])
    return Reading(epochs=epochs)
