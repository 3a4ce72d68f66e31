"""Compares the Trainer with a plain loop that takes each step as one large batch, on one CPU process."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from job_trainer import JobTrainer
from library_models import Dataset
from observation import whole_weights
from torch import Tensor, nn
from torch.utils.data import default_collate

from trainmatrix_kit import Cell, Job, comparison
from trainmatrix_kit.pytorch import DTYPES, optimizer_for, schedule_for
from trainmatrix_kit.workloads import Weights

Build = Callable[[Job], nn.Module]
#: Computes the loss from logits and labels. The plain loop does not use the model's own loss, which is under test.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class TrainingResult:
    weights: Weights
    losses: list[float]


def next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def differences(cell: Cell, job: Job, build: Build, dataset: Dataset, loss: Loss, layer: str) -> list[str]:
    """What is wrong with the Trainer's logged losses and updates, on any rank. FSDP wraps each `layer`."""
    wrapping = {"fsdp_config": {"transformer_layer_cls_to_wrap": [layer]}} if job.strategy.startswith("fsdp") else {}
    trainer = JobTrainer(job, build(job), dataset, cell.local_directory(), **wrapping)
    trainer.train()
    return compared(cell, job, build, dataset, loss, TrainingResult(whole_weights(trainer), trainer.history.losses))


def compared(cell: Cell, job: Job, build: Build, dataset: Dataset, loss: Loss, result: TrainingResult) -> list[str]:
    """What is wrong with any rank's `result`. All ranks must call this."""
    initial = _weights(build(job))
    runs = cell.gather(result)
    exact, plain = cell.once(lambda: [_plain_run(job, build, dataset, loss, own) for own in ("fp64", job.precision)])
    if counts := {len(run.losses) for run in runs} - {job.steps}:
        return [f"{counts.pop()} losses were logged for {job.steps} steps"]

    # Softmax ignores what a key's bias adds, so its update is nothing but rounding.
    names = [name for name in initial if not name.endswith("key.bias")]
    reference = {name: exact.weights[name] for name in names}
    bounds = comparison.LOSS_BOUNDS[job.precision]
    updates: list[comparison.Deviation] = []
    losses: list[comparison.Deviation] = []
    for run in runs:
        seen = {name: run.weights[name] for name in names}
        updates += comparison.compare_updates(
            seen, initial=initial, reference=reference, plain=plain.weights, precision=job.precision
        ).values()
        losses += comparison.compare_series(
            "logged loss", run.losses, reference=exact.losses, plain=plain.losses, bounds=bounds
        )
    comparison.record_worst(cell, updates + losses)
    comparison.record_losses(cell, runs[0].losses, exact.losses)

    lines = [f"{own.describe(job.precision)}: {own.pattern}" for own in losses if own.wrong][:1]
    if wrong := {own.what for own in updates if own.wrong}:
        worst = max(updates, key=lambda own: own.share)
        facts = (worst.describe(job.precision), f"{len(wrong)} of {len(names)} tensors", worst.pattern)
        lines.append("; ".join(filter(None, facts)))
    return lines


def _plain_run(job: Job, build: Build, dataset: Dataset, loss_of: Loss, precision: str) -> TrainingResult:
    master = torch.float64 if precision == "fp64" else torch.float32
    model = build(job).to(master)
    optimizer = optimizer_for(job, model.parameters())
    schedule = schedule_for(job, optimizer)
    scaler = torch.amp.GradScaler("cpu", init_scale=job.loss_scale, enabled=precision == "fp16")
    narrow = DTYPES[precision] if precision in ("bf16", "fp16") else None
    losses = []
    for step in range(job.steps):
        batch = default_collate([dataset[index] for index in job.window(step)])
        labels = batch.pop("labels")
        with torch.autocast("cpu", narrow, enabled=narrow is not None):
            logits = model(**batch).logits
        loss = loss_of(logits.to(master), labels)
        scaler.scale(loss).backward()
        if job.clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return TrainingResult(_weights(model), losses)


def _weights(model: nn.Module) -> Weights:
    return {name: parameter.detach().double().numpy().copy() for name, parameter in model.named_parameters()}
