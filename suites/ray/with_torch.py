"""A worker's side of `ddp`: the plain torch loop of Ray Train's tutorial, with Ray's model, loader and checkpoint."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import count, islice
from typing import Any

import options
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from checkpoints import Checkpoints
from torch.utils.data import DataLoader

from trainmatrix_kit import Job, Reading, Trained, pytorch, traits
from trainmatrix_kit.workloads import IGNORE


def train(job: Job) -> Trained:
    context, device = ray.train.get_context(), ray.train.torch.get_device()
    workers = context.get_world_size()
    transformer = pytorch.Transformer(job)
    model = _prepared(job, transformer)
    optimizer = pytorch.optimizer_for(job, pytorch.parameter_groups(job, model.named_parameters()))
    scheduler = pytorch.schedule_for(job, optimizer)
    scaler = torch.amp.GradScaler(
        device.type, init_scale=job.loss_scale, growth_interval=job.growth_interval, enabled=job.precision == "fp16"
    )
    parts = {"model": transformer, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    pytorch.seed(job, context.get_world_rank())
    checkpoints = Checkpoints(job, parts, transformer.witness)
    start = checkpoints.load(job.resume_from) if job.resume_from else 0

    def logits(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, pytorch.DTYPES[job.precision], enabled=job.precision != "fp32"):
            return model(tokens.to(device))

    events = pytorch.Events(
        job=job,
        model=transformer,
        wrapped=model,
        save=checkpoints.save,
        read=lambda: [model.state_dict(), optimizer.state_dict()],
        forward=logits,
    )

    losses, norms, scales, rates = [], [], [], []
    for step, batches in islice(enumerate(_windows(job)), start, job.steps):
        labels = _summed(torch.stack([(batch["labels"] != IGNORE).sum() for batch in batches]))
        optimizer.zero_grad()
        shares = []
        for position, batch in enumerate(batches):
            events.before(step, position)
            with nullcontext() if workers == 1 or batch is batches[-1] else model.no_sync():
                loss = pytorch.loss_sum(logits(batch["tokens"]), batch["labels"]) / labels
                # Gradients are averaged over the workers, and their losses are parts of a sum.
                scaler.scale(loss * workers).backward()
            shares.append(loss.detach())
        losses.append(_summed(torch.stack(shares)))
        if job.clip:
            scaler.unscale_(optimizer)
            norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)))
        rates.append(optimizer.param_groups[0]["lr"])
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if scaler.is_enabled():
            scales.append(scaler.get_scale())

    if job.save_to:
        checkpoints.save(job.save_to, job.steps)
    checkpoints.finish()
    return Trained(
        weights=pytorch.arrays(transformer.named_parameters()),
        losses=losses,
        gradient_norms=norms,
        loss_scales=scales,
        learning_rates=rates,
        samples=transformer.witness.samples,
        evaluations=events.evaluations,
        evidence=pytorch.evidence(
            transformer.witness,
            parameters=pytorch.holding(model.parameters()),
            optimizer=pytorch.holding(pytorch.optimizer_state(optimizer)),
            gradients=pytorch.holding(parameter.grad for parameter in model.parameters()),
        ),
    )


def _prepared(job: Job, transformer: pytorch.Transformer) -> Any:
    if job.has(options.MOVED_BY_HAND):
        transformer.to(ray.train.torch.get_device())
    usual = {"parallel_strategy_kwargs": pytorch.ddp_settings(job)}
    model = ray.train.torch.prepare_model(transformer, **traits.merged(usual, job.options.get("prepare_model", {})))
    seen = (trait for trait, (attribute, value) in options.DDP.items() if getattr(model, attribute, None) == value)
    transformer.witness.observed.update(trait.name for trait in seen)
    return model


def read(job: Job) -> Reading:
    """Ray has no API that gathers evaluation results."""
    tokens = [torch.cat([batch["tokens"] for batch in epoch]) for epoch in islice(_epochs(job), 2)]
    return Reading(epochs=[job.workload.identify(epoch.cpu().numpy()) for epoch in tokens])


def _summed(values: torch.Tensor) -> float:
    total = values.sum()
    dist.all_reduce(total)
    return float(total)


def _epochs(job: Job) -> Iterator[list[Any]]:
    workers = ray.train.get_context().get_world_size()
    # Without its own generator, the loader would draw from the one that dropout uses.
    generator = torch.Generator().manual_seed(job.seed)
    plain = DataLoader(pytorch.Samples(job), job.batch_size // workers, shuffle=job.shuffle, generator=generator)
    loader = ray.train.torch.prepare_data_loader(plain)
    for epoch in count():
        if workers > 1:
            loader.sampler.set_epoch(epoch)
        yield list(loader)


def _windows(job: Job) -> Iterator[list[Any]]:
    """This worker's micro-batches for each step."""
    for batches in _epochs(job):
        for first in range(0, len(batches), job.accumulation):
            yield batches[first : first + job.accumulation]
