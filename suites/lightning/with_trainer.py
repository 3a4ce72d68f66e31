"""The workload as a LightningModule. The Trainer owns the loop, accumulation, clipping, scaling and checkpoints."""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import options
import shims
import torch
import torch.distributed as dist
import trainer_data
import trainer_events
from lightning import LightningModule, Trainer
from lightning.pytorch import plugins
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import grad_norm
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
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from trainmatrix_kit import pytorch, traits
from trainmatrix_kit.adapter import Holding, Reading, Trained
from trainmatrix_kit.job import Job
from trainmatrix_kit.workloads import IGNORE

#: Its name before 2.2 ends in "Plugin".
MixedPrecision = getattr(plugins, "MixedPrecision", None) or plugins.MixedPrecisionPlugin


class LitTransformer(LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        if not job.has(options.CONFIGURE_MODEL):
            self.model = pytorch.Transformer(job)
        self.losses: dict[int, list[float]] = defaultdict(list)
        self.scales: dict[int, float] = {}
        self.epochs: dict[int, list[int]] = defaultdict(list)
        self.evaluations: dict[tuple[int, int], float] = {}
        self.norms: list[float] = []
        self.rates: list[float] = []
        self.gradients: Holding | None = None
        self._random_states: Tensor | None = None

    @property
    def position(self) -> tuple[int, int]:
        """The step and the micro-batch that come next."""
        step = self.global_step // trainer_events.steps_per_update(self.job)
        return step, len(self.losses.get(step, ()))

    def train_dataloader(self) -> DataLoader:
        return trainer_data.training_loader(self.job)

    def val_dataloader(self) -> DataLoader:
        return trainer_data.validation_loader(self.job)

    def predict_dataloader(self) -> DataLoader:
        return DataLoader(pytorch.Samples(self.job, self.job.evaluation_samples), batch_size=4)

    def configure_optimizers(self) -> list[dict[str, Any]]:
        groups = pytorch.parameter_groups(self.job, self.named_parameters())
        parts = [[group] for group in groups] if self.job.has(options.TWO_OPTIMIZERS) else [groups]
        settings = {"interval": "step", **self.job.options.get("schedule", {})} if self.automatic_optimization else {}
        optimizers = [optimizer_for(self.job, part) for part in parts]
        return [
            {"optimizer": one, "lr_scheduler": {"scheduler": self._schedule(one), **settings}} for one in optimizers
        ]

    def _schedule(self, optimizer: torch.optim.Optimizer) -> Any:
        if self.job.has(options.PLATEAU):
            return lr_scheduler.ReduceLROnPlateau(optimizer, factor=options.GAMMA, patience=0)
        if self.job.has(options.ESTIMATED_STEPS):
            steps = self.trainer.estimated_stepping_batches
            return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        if "schedule" in self.job.options:
            return lr_scheduler.ExponentialLR(optimizer, options.GAMMA)
        return pytorch.schedule_for(self.job, optimizer)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor | None:
        loss = self._loss(batch)
        self._note(batch, loss)
        if self.job.has(options.PLATEAU):
            self.log("constant", 1.0)
        # The Trainer averages over the ranks and, as documented, divides by `accumulate_grad_batches`, even in an
        # epoch's last, shorter window. This loss is to be summed.
        return loss * self.trainer.world_size * self.job.accumulation

    def _loss(self, batch: dict[str, Tensor]) -> Tensor:
        labels = self.all_gather(batch["labels_in_step"]).sum()
        return pytorch.loss_sum(self.model(batch["tokens"]), batch["labels"]) / labels

    def _note(self, batch: dict[str, Tensor], loss: Tensor) -> None:
        if self.job.has(options.LOGGING):
            self.log("loss", loss * self.trainer.world_size, sync_dist=True)
            total = self.trainer.callback_metrics["loss"]
        else:
            total = self.all_gather(loss.detach()).sum()
        self.losses[self.position[0]].append(float(total))
        self.epochs[self.current_epoch] += self.job.workload.identify(batch["tokens"].cpu().numpy())

    def on_validation_start(self) -> None:
        self._validated = torch.zeros(2, device=self.device)

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        loss, labels = pytorch.loss_sum(self.model(batch["tokens"]), batch["labels"]), (batch["labels"] != IGNORE).sum()
        if self.job.has(options.LOGGING):
            self.log("validation", loss / labels, batch_size=int(labels), sync_dist=True)
        self._validated = self._validated + torch.stack([loss, labels])

    def on_validation_end(self) -> None:
        if any(event.kind == "evaluate" for event in self.job.events_before(*self.position)):
            if self.job.has(options.LOGGING):
                mean = self.trainer.callback_metrics["validation"]
            else:
                mean = torch.div(*self.all_gather(self._validated).reshape(-1, 2).sum(0))
            self.evaluations[self.position] = float(mean)

    def predict_step(self, batch: dict[str, Tensor], batch_idx: int) -> list[int]:
        return self.job.workload.identify(batch["tokens"].cpu().numpy())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["random"] = random_states(self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._random_states = checkpoint["random"]

    def on_train_start(self) -> None:
        if self._random_states is not None:
            restore_random_state(self, self._random_states)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if optimizer is not self.trainer.optimizers[0]:
            return
        self.rates.append(optimizer.param_groups[0]["lr"])
        self.gradients = pytorch.holding(parameter.grad for parameter in self.parameters())
        if self.job.clip:
            self.norms.append(float(grad_norm(self, 2)["grad_2.0_norm_total"]))

    def on_train_batch_end(self, *_: Any) -> None:
        if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
            self.scales[len(self.losses)] = scaler.get_scale()

    def on_train_end(self) -> None:
        # Collected in this hook, because afterwards the Trainer moves the model and the optimizer to the CPU.
        self.evidence = pytorch.evidence(
            self.model.witness,
            parameters=pytorch.holding(self.parameters()),
            optimizer=optimizer_holding(self.trainer.optimizers[0]),
            gradients=self.gradients,
        )


# The Trainer behaves differently once a hook is overridden, so each of these is mixed in only for its option.


class Manual(LitTransformer):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.automatic_optimization = False

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        optimizers, toggling = _listed(self.optimizers()), self.job.has(options.TOGGLING)
        last = (batch_idx + 1) % self.job.accumulation == 0 or self.trainer.is_last_batch
        for optimizer in optimizers if toggling else optimizers[:1]:
            with optimizer.toggle_model(sync_grad=last) if toggling else nullcontext():
                loss = self._loss(batch)
                self.manual_backward(loss * self.trainer.world_size)
        self._note(batch, loss)
        if last:
            for optimizer, schedule in zip(optimizers, _listed(self.lr_schedulers()), strict=True):
                optimizer.step()
                optimizer.zero_grad(set_to_none=not self.job.has(options.KEPT_GRADIENTS))
                schedule.step()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        super().on_before_optimizer_step(optimizer)
        # In fp16 the gradients are unscaled only by now.
        if self.job.clip:
            self.clip_gradients(optimizer, self.job.clip, "norm")


def _listed(one_or_more: Any) -> list[Any]:
    return one_or_more if isinstance(one_or_more, list) else [one_or_more]


class BuiltLate(LitTransformer):
    def configure_model(self) -> None:
        if not hasattr(self, "model"):
            self.model = pytorch.Transformer(self.job)


class OwnClipping(LitTransformer):
    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self.clip_gradients(optimizer, self.job.clip, "norm")


class KeptGradients(LitTransformer):
    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        optimizer.zero_grad(set_to_none=False)


_HOOKS = {
    options.MANUAL: Manual,
    options.CONFIGURE_MODEL: BuiltLate,
    options.OWN_CLIPPING: OwnClipping,
    options.KEPT_GRADIENTS: KeptGradients,
}


def _trainer(job: Job, disk: trainer_events.SlowDisk) -> Trainer:
    precision, callbacks = PRECISIONS[job.precision], trainer_events.callbacks(job)
    settings: dict[str, Any] = {"plugins": [], **trainer_events.validation_settings(job)}
    if shims.needs_plugin(job):
        settings["plugins"].append(MixedPrecision(precision, "cpu"))
    else:
        settings["precision"] = precision
    if job.has(traits.ASYNCHRONOUS_SAVES):
        settings["plugins"].append(plugins.AsyncCheckpointIO(disk))
        callbacks.append(LambdaCallback(on_train_end=disk.release, on_exception=disk.release))
    if job.has(options.MAX_EPOCHS):
        settings["max_epochs"] = job.steps // job.steps_per_epoch
    else:
        settings["max_steps"] = job.steps * trainer_events.steps_per_update(job)
    if job.has(options.ACCUMULATION_SCHEDULER):
        callbacks.append(GradientAccumulationScheduler({0: job.accumulation}))
    elif not job.has(options.MANUAL):
        settings["accumulate_grad_batches"] = job.accumulation
    return Trainer(
        accelerator=job.accelerator,
        **placement(job),
        strategy=DDPStrategy(**ddp_arguments(job)) if job.strategy == "trainer-ddp" else "auto",
        gradient_clip_val=None if job.has(options.MANUAL) or job.has(options.OWN_CLIPPING) else job.clip,
        callbacks=callbacks,
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings | job.options.get("trainer", {}),
    )


def _fit(job: Job) -> tuple[Trainer, LitTransformer]:
    disk = trainer_events.SlowDisk()
    trainer = _trainer(job, disk)
    seed_rank(job, trainer.global_rank)
    pytorch.start_scaler(getattr(trainer.precision_plugin, "scaler", None), job)
    hooks = [kind for option, kind in _HOOKS.items() if job.has(option)]
    module = type("Module", (*hooks, LitTransformer), {})(job)
    data = trainer_data.Data(job) if job.has(options.DATA_MODULE) else None
    if job.has(options.VALIDATE_FIRST):
        trainer.validate(module, datamodule=data, verbose=False)
    trainer.fit(module, datamodule=data, ckpt_path=job.resume_from and trainer_events.checkpoint_in(job.resume_from))
    if disk.wrote_in_background:
        module.evidence = replace(module.evidence, observed=module.evidence.observed | {traits.ASYNCHRONOUS_SAVES.name})
    return trainer, module


def train(job: Job) -> Trained:
    _, module = _fit(job)
    return Trained(
        weights=pytorch.arrays(module.model.named_parameters()),
        losses=[sum(parts) for parts in module.losses.values()],
        evidence=module.evidence,
        gradient_norms=module.norms,
        loss_scales=list(module.scales.values()),
        learning_rates=module.rates,
        samples=module.model.witness.samples,
        evaluations=list(module.evaluations.values()),
    )


def read(job: Job) -> Reading:
    """Evaluation is `predict`, the one loop for which Lightning promises no padding."""
    trainer, module = _fit(replace(job, steps=2 * job.steps_per_epoch))
    shares = [trainer.predict(module)]
    if trainer.world_size > 1:
        own, shares = shares[0], [[]] * trainer.world_size
        dist.all_gather_object(shares, own)
    evaluated = [sample for share in shares for batch in share for sample in batch]
    return Reading(epochs=list(module.epochs.values()), evaluated=evaluated)
