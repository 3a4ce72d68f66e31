"""The workload in Paddle's dynamic graph. bf16 and fp16 are its O1 mixed precision."""

from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import loading
import numpy as np
import observe
import offers
import options
import paddle
import paddle.distributed as dist
from model import Transformer, loss_sum
from optimizers import optimizer_for, schedule_for
from paddle import Tensor
from paddle.io import DataLoader, Dataset, DistributedBatchSampler
from strategies import Single, strategy_for

from trainmatrix_kit import Evidence, Job, Layout, Reading, Trained, machine, traits
from trainmatrix_kit.job import Event
from trainmatrix_kit.workloads import IGNORE, Array

_HALVES = {"bf16": "bfloat16", "fp16": "float16"}

offer, loader_offer, load = offers.for_training, offers.for_loading, loading.load


def layout(job: Job) -> Layout:
    return strategy_for(job).layout()


def train(job: Job) -> Trained:
    # Optimizer state is saved by its parameter's number in the process, so each job counts from zero again.
    with paddle.utils.unique_name.guard():
        return _train(job, strategy_for(job))


def _train(job: Job, strategy: Single) -> Trained:
    paddle.seed(job.random_seed(strategy.replica))
    transformer = Transformer(job)
    model = strategy.model(transformer)
    schedule = schedule_for(job)
    optimizer = strategy.optimizer(optimizer_for(job, schedule, model))
    scaler = strategy.scaler(
        paddle.amp.GradScaler(
            enable=job.precision == "fp16",
            init_loss_scaling=job.loss_scale,
            incr_every_n_steps=job.growth_interval,
            decr_every_n_nan_or_inf=1,
        )
    )

    # Only now, as DataParallel never reduces a tensor that was frozen when it wrapped the model.
    transformer.set_trainable(job.unfrozen_after(), trainable=False)
    start = 0
    if job.resume_from:
        strategy.load(model, optimizer, job.resume_from)
        own = job.resume_from / f"rank-{dist.get_rank()}.pdstate"
        rest = paddle.load(str(own if own.exists() else job.resume_from / "rank-0.pdstate"), return_numpy=True)
        scaler.load_state_dict(rest["scaler"])
        if own.exists():
            paddle.set_rng_state(rest["random"])
        start = rest["step"]

    def forward(tokens: Tensor) -> Tensor:
        with paddle.amp.auto_cast(job.precision in _HALVES, dtype=_HALVES.get(job.precision, "float16")):
            return model(tokens)

    def save(folder: Path, steps: int) -> None:
        strategy.save(model, optimizer, folder)
        rest = {"scaler": scaler.state_dict(), "random": paddle.get_rng_state(), "step": steps}
        paddle.save(rest, str(folder / f"rank-{dist.get_rank()}.pdstate"))

    evaluations = []

    def evaluate() -> None:
        batch = job.evaluation_batch()
        shares = (np.split(part, strategy.replicas)[strategy.replica] for part in (batch.tokens, batch.labels))
        tokens, labels = strategy.batch([paddle.to_tensor(share) for share in shares])
        model.eval()
        with paddle.no_grad():
            evaluations.append(strategy.total(loss_sum(forward(tokens), labels)) / int((batch.labels != IGNORE).sum()))
        model.train()

    def carry_out(event: Event) -> None:
        if event.folder:
            save(event.folder, event.step)
        elif event.kind == "evaluate":
            evaluate()
        elif event.kind == "unfreeze":
            transformer.set_trainable(event.tensors, trainable=True)
        elif any([model.state_dict(), optimizer.state_dict()]):
            transformer.witness.observed.add(traits.STATE_READ.name)

    losses, norms, scales, rates, gradients = [], [], [], [], None
    for step, window in zip(range(start, job.steps), _windows(job, strategy, start), strict=False):
        labels = sum(strategy.total((batch[1] != IGNORE).astype("float32").sum()) for batch in window)
        losses.append(0.0)
        for index, batch in enumerate(window):
            for event in job.events_before(step, index):
                carry_out(event)
            with strategy.micro_batch(model, last=batch is window[-1]):
                loss = loss_sum(forward(batch[0]), batch[1]) / labels
                scaler.scale(loss * strategy.loss_factor).backward()
            losses[-1] += strategy.total(loss)
        strategy.reduce(model)
        gradients = observe.holding(observe.gradients(model))
        if job.clip:
            norms.append(_gradient_norm(model) / _scale(scaler))
        rates.append(optimizer.get_lr())
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad(set_to_zero=job.has(options.ZEROED_GRADIENTS))
        schedule.step()
        if scaler.is_enable():
            scales.append(_scale(scaler))

    if job.save_to:
        save(job.save_to, job.steps)
    ranks, backend = observe.answering_ranks()
    evidence = Evidence(
        matmul_dtypes=frozenset(transformer.witness.matmul_dtypes),
        matmul_devices=frozenset(transformer.witness.matmul_devices),
        logit_gradient=transformer.witness.logit_gradient,
        batch_times=tuple(transformer.witness.batch_times),
        peak_memory=paddle.device.cuda.max_memory_allocated() if job.accelerator == "cuda" else machine.peak_memory(),
        ranks=ranks,
        backend=backend,
        observed=frozenset(transformer.witness.observed),
        parameters=observe.holding(model.parameters()),
        optimizer=observe.optimizer_holding(optimizer),
        gradients=gradients,
    )
    return Trained(
        weights=transformer.weights(),
        losses=losses,
        evidence=evidence,
        gradient_norms=norms,
        loss_scales=scales,
        learning_rates=rates,
        samples=transformer.witness.samples,
        evaluations=evaluations,
    )


def read(job: Job) -> Reading:
    """Paddle leaves the gathering of evaluation results, and their padding, to its user."""
    strategy = strategy_for(job)
    if dist.get_rank() != strategy.replica:
        return Reading(epochs=[])
    epochs = islice(_epochs(job, strategy, 0), 2)
    return Reading(
        epochs=[
            [n for tokens, _ in epoch for n in job.workload.identify(observe.local(tokens).numpy())] for epoch in epochs
        ]
    )


def _scale(scaler: Any) -> float:
    return scaler.state_dict()["scale"].item() if scaler.is_enable() else 1.0


def _gradient_norm(model: Any) -> float:
    """Paddle clips inside the optimizer and does not expose the norm. The clipped update shows if it was right."""
    return float(sum((observe.whole(gradient) ** 2).sum() for gradient in observe.gradients(model)) ** 0.5)


class _Samples(Dataset):
    def __init__(self, job: Job) -> None:
        self.data = job.dataset()

    def __len__(self) -> int:
        return len(self.data.tokens)

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        return self.data.tokens[index], self.data.labels[index]


def _epochs(job: Job, strategy: Single, first: int) -> Iterator[list[list[Tensor]]]:
    samples, size = _Samples(job), job.batch_size // strategy.replicas
    sampler = DistributedBatchSampler(samples, size, strategy.replicas, strategy.replica, shuffle=job.shuffle)
    # After the first epoch, the sampler counts the epochs itself.
    sampler.set_epoch(first)
    loader = DataLoader(samples, batch_sampler=sampler)
    return (list(map(strategy.batch, loader)) for _ in count())


def _windows(job: Job, strategy: Single, start: int) -> Iterator[list[list[Tensor]]]:
    """The micro-batches of each step from `start` on."""
    epoch, done = divmod(start, job.steps_per_epoch)
    size = job.accumulation
    epochs = _epochs(job, strategy, epoch)
    return islice((batches[at : at + size] for batches in epochs for at in range(0, len(batches), size)), done, None)
