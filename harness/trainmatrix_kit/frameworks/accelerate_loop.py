"""The training loop of Accelerate's tutorials, for every suite that trains through an `Accelerator`.

It honours these of `Job.options`. The first six are tables of arguments.

- `accelerator`, `accumulation`, `loader`, `ddp`: for `Accelerator`, `GradientAccumulationPlugin`,
  `DataLoaderConfiguration` and `DistributedDataParallelKwargs`.
- `save_state`, `zero_grad`: for those methods.
- `prepare`: "separately", "twice" or "model first".
- `no_sync`: if true, the loop accumulates by hand, and not with `accumulate`.
- `autocast`: if true, the forward pass and the loss are inside `Accelerator.autocast`.
- `unwrap_model`: if true, the state is read from the unwrapped model, and not with `get_state_dict`.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, utils
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainmatrix_kit import pytorch, traits
from trainmatrix_kit.adapter import Evidence, Holding, Layout, Reading, Trained
from trainmatrix_kit.frameworks import accelerate_cpu, accelerate_state
from trainmatrix_kit.job import Job
from trainmatrix_kit.traits import Offer
from trainmatrix_kit.workloads import IGNORE, Weights

#: Each rank's share of a batch that is evaluated. The last batch is then padded on any number of devices but one.
_EVALUATION_SHARE = 5


class DataParallel:
    """An `Accelerator` with no plugin, and how to observe it. Other strategies override what differs."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.gradients: Holding | None = None

    @staticmethod
    def layout(devices: int) -> Layout:
        return Layout()

    @staticmethod
    def offer(job: Job) -> Offer:
        """The common traits that `train` honours with this strategy."""
        return Offer(
            traits=traits.COMMON,
            declined={traits.ASYNCHRONOUS_SAVES: "save_state is synchronous"},
            # Fused SGD raises when a tensor gets its first gradient late, and with shards only on some ranks.
            conflicts=[[traits.FUSED_OPTIMIZER, traits.UNFROZEN]],
        )

    @staticmethod
    def prepare_cpu(precision: str, announce: Callable[[str], None]) -> None:
        """Put in place the shims that CPU ranks need, and tell `announce` of each."""
        if precision == "fp16":
            announce(accelerate_cpu.allow_fp16())

    def settings(self) -> dict[str, Any]:
        """The arguments of `Accelerator` that select this strategy."""
        scaling = utils.GradScalerKwargs(init_scale=self.job.loss_scale, growth_interval=self.job.growth_interval)
        ddp = pytorch.ddp_settings(self.job) | self.job.options.get("ddp", {})
        return {"kwargs_handlers": [scaling, utils.DistributedDataParallelKwargs(**ddp)]}

    def prepare(self, accelerator: Any, model: nn.Module, loader: DataLoader) -> tuple[Any, ...]:
        """The prepared model, optimizer, loader and scheduler."""
        how = self.job.options.get("prepare")
        if how == "model first":
            model = accelerator.prepare(model)
            optimizer, scheduler = self.optimizer_and_scheduler(accelerator, model)
            return (model, *accelerator.prepare(optimizer, loader, scheduler))
        optimizer, scheduler = self.optimizer_and_scheduler(accelerator, model)
        objects = (model, optimizer, loader, scheduler)
        if how == "separately":
            return tuple(accelerator.prepare(one) for one in objects)
        prepared = accelerator.prepare(*objects)
        return accelerator.prepare(*prepared) if how == "twice" else prepared

    def optimizer_and_scheduler(self, accelerator: Any, model: nn.Module) -> tuple[Any, Any]:
        job = self.job
        optimizer = pytorch.optimizer_for(job, pytorch.parameter_groups(job, model.named_parameters()))
        if accelerator.split_batches or not accelerator.step_scheduler_with_optimizer:
            return optimizer, pytorch.schedule_for(job, optimizer)
        # Without split batches, Accelerate documents that the schedule takes a step for each process.
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: job.lr_factor(step // job.devices))

    def watch(self, accelerator: Any, model: Any, optimizer: Any) -> None:
        """Take the objects that `prepare` returned."""
        self.accelerator, self.model, self.optimizer = accelerator, model, optimizer
        optimizer.optimizer.register_step_pre_hook(self._before_step)

    def _before_step(self, *_: object) -> None:
        self.gradients = pytorch.holding(parameter.grad for parameter in self.model.parameters())

    def save(self, folder: Path) -> None:
        self.accelerator.save_state(str(folder), **self.job.options.get("save_state", {}))

    def load(self, folder: Path) -> None:
        self.accelerator.load_state(str(folder))

    def state_dicts(self) -> list[Any]:
        if self.job.options.get("unwrap_model"):
            return [self.accelerator.unwrap_model(self.model).state_dict(), self.optimizer.state_dict()]
        return [self.accelerator.get_state_dict(self.model), self.optimizer.state_dict()]

    def loss_scale(self) -> float | None:
        return self.accelerator.scaler.get_scale() if self.accelerator.scaler else None

    def weights(self) -> Weights:
        module = self.model.module if isinstance(self.model, nn.parallel.DistributedDataParallel) else self.model
        return pytorch.arrays(module.named_parameters())

    def working_copies(self) -> Weights | None:
        return None

    def evidence(self, model: pytorch.Transformer) -> Evidence:
        return pytorch.evidence(
            model.witness,
            parameters=pytorch.holding(self.model.parameters()),
            optimizer=pytorch.holding(pytorch.optimizer_state(self.optimizer)),
            gradients=self.gradients,
        )


@dataclass
class StepCounter:
    """Accelerate does not save the position in the data, so this is registered for checkpointing."""

    step: int = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


def new_accelerator(job: Job, strategy: DataParallel, **loading: Any) -> Any:
    """`loading` is for `DataLoaderConfiguration`, unless the job's options say otherwise."""
    accelerate_state.reset()
    pytorch.await_rendezvous()
    # The loader takes its seed from here, so it is the same on every rank and after resuming.
    utils.set_seed(job.seed)
    steps = 1 if job.options.get("no_sync") else job.accumulation
    accumulation: dict[str, Any] = {"gradient_accumulation_steps": steps}
    if plugin := job.options.get("accumulation"):
        accumulation = {"gradient_accumulation_plugin": utils.GradientAccumulationPlugin(num_steps=steps, **plugin)}
    return Accelerator(
        cpu=job.accelerator == "cpu",
        mixed_precision="no" if job.precision == "fp32" else job.precision,
        dataloader_config=utils.DataLoaderConfiguration(**loading | job.options.get("loader", {})),
        **accumulation,
        **job.options.get("accelerator", {}),
        **strategy.settings(),
    )


def train(job: Job, kind: type[DataParallel]) -> Trained:
    strategy = kind(job)
    # With split batches the schedule takes one step for each of the optimizer's, on any number of devices.
    accelerator = new_accelerator(job, strategy, split_batches=True, use_seedable_sampler=True)
    transformer = pytorch.Transformer(job)
    size = job.batch_size // (1 if accelerator.split_batches else accelerator.num_processes)
    # Without its own generator, a loader that starts mid-epoch would draw from the one that dropout uses.
    plain_loader = DataLoader(pytorch.Samples(job), size, shuffle=job.shuffle, generator=torch.Generator())
    model, optimizer, loader, scheduler = strategy.prepare(accelerator, transformer, plain_loader)
    strategy.watch(accelerator, model, optimizer)
    counter = StepCounter()
    accelerator.register_for_checkpointing(counter)
    pytorch.seed(job, accelerator.process_index)
    events = pytorch.Events(
        job=job,
        model=transformer,
        wrapped=model,
        save=lambda folder, _: strategy.save(folder),
        read=strategy.state_dicts,
        forward=partial(_gathered_logits, accelerator, model),
    )
    if job.resume_from:
        strategy.load(job.resume_from)

    by_hand = job.options.get("no_sync")
    losses, norms, scales, rates = [], [], [], []
    step_loss = torch.zeros((), device=accelerator.device)
    for batch, labels, position, last in _batches(job, accelerator, loader, counter.step):
        events.before(counter.step, position)
        rate = optimizer.param_groups[0]["lr"]
        window = (nullcontext() if last else accelerator.no_sync(model)) if by_hand else accelerator.accumulate(model)
        with window:
            ends_step = last if by_hand else accelerator.sync_gradients
            with accelerator.autocast() if job.options.get("autocast") else nullcontext():
                loss = pytorch.loss_sum(model(batch["tokens"]), batch["labels"]) / labels
            # As Accelerate's guide to samples of unequal size says: undo its means over ranks and micro-batches.
            accelerator.backward(loss * accelerator.num_processes * accelerator.gradient_accumulation_steps)
            if ends_step and job.clip:
                norms.append(float(pytorch.whole(accelerator.clip_grad_norm_(model.parameters(), job.clip))))
            if ends_step or not by_hand:
                optimizer.step()
                if ends_step or accelerator.step_scheduler_with_optimizer:
                    scheduler.step()
                optimizer.zero_grad(**job.options.get("zero_grad", {}))
        step_loss += loss.detach()
        if ends_step:
            losses.append(accelerator.reduce(step_loss, "sum").item())
            step_loss.zero_()
            rates.append(rate)
            if job.precision == "fp16" and (scale := strategy.loss_scale()):
                scales.append(scale)
            counter.step += 1
            if counter.step == job.steps:
                break

    if job.save_to:
        strategy.save(job.save_to)
        accelerator.wait_for_everyone()
    return Trained(
        weights=strategy.weights(),
        replicated=strategy.working_copies(),
        losses=losses,
        gradient_norms=norms,
        loss_scales=scales,
        learning_rates=rates,
        samples=transformer.witness.samples,
        evaluations=events.evaluations,
        evidence=strategy.evidence(transformer),
    )


def _gathered_logits(accelerator: Any, model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """Evaluates through a second prepared loader, while the first is in the middle of its epoch."""
    size = _EVALUATION_SHARE * (accelerator.num_processes if accelerator.split_batches else 1)
    loader = accelerator.prepare_data_loader(DataLoader(TensorDataset(tokens), size))
    return torch.cat([accelerator.gather_for_metrics(model(batch)) for (batch,) in loader])


def _batches(job: Job, accelerator: Any, loader: Any, start: int) -> Iterator[tuple[Any, int, int, bool]]:
    """The micro-batches from step `start` on, each with its step's number of labels, its place, and if it is last."""
    first_epoch, done = divmod(start, job.steps_per_epoch)
    for epoch in range(first_epoch, -(-job.steps // job.steps_per_epoch)):
        # Labels are counted in a separate pass, because reading ahead would end the epoch early for `accumulate`.
        loader.set_epoch(epoch)
        own = torch.stack([(batch["labels"] != IGNORE).sum() for batch in loader])
        labels = [int(window.sum()) for window in accelerator.reduce(own, "sum").split(job.accumulation)]
        loader.set_epoch(epoch)
        skipped = done * job.accumulation if epoch == first_epoch else 0
        remaining = accelerator.skip_first_batches(loader, skipped) if skipped else loader
        for index, batch in enumerate(remaining, start=skipped):
            # A loader that skipped too little runs past the epoch's end, which the check should get to see.
            step, position = divmod(index % len(own), job.accumulation)
            yield batch, labels[step], position, position + 1 == job.accumulation or index + 1 == len(own)


def read(job: Job, kind: type[DataParallel]) -> Reading:
    """Uses the default loader settings, unlike `train`: whole batches, shuffled by a shared generator."""
    accelerator = new_accelerator(job, kind(job))
    pytorch.seed(job, accelerator.process_index)
    size = job.batch_size // accelerator.num_processes
    training = accelerator.prepare_data_loader(DataLoader(pytorch.Samples(job), size, shuffle=True))
    evaluation = accelerator.prepare_data_loader(DataLoader(pytorch.Samples(job, job.evaluation_samples), size))
    return Reading(
        epochs=[_numbers(job, (batch["tokens"] for batch in training)) for _ in range(2)],
        evaluated=_numbers(job, (accelerator.gather_for_metrics(batch["tokens"]) for batch in evaluation)),
    )


def _numbers(job: Job, batches: Iterator[torch.Tensor]) -> list[int]:
    return [sample for tokens in batches for sample in job.workload.identify(tokens.cpu().numpy())]
