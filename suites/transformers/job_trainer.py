"""The Trainer with a job's optimizer, schedule and loss scale. Its loop, loader and checkpoints are left alone."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from arguments import FIELDS, training_arguments
from observation import StepLog
from torch.utils.data import SequentialSampler
from transformers import PrinterCallback, Trainer, TrainerCallback

from trainmatrix_kit.job import Job
from trainmatrix_kit.pytorch import (
    optimizer_for,
    optimizer_settings,
    parameter_groups,
    schedule_for,
    seed,
    start_scaler,
)


class SeedDropout(TrainerCallback):
    """The Trainer's one seed also orders the data, so it cannot differ between ranks or in a job that resumes."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        seed(self.job, args.process_index)


class JobTrainer(Trainer):
    def __init__(
        self,
        job: Job,
        model: torch.nn.Module,
        dataset: Any,
        output_dir: Path,
        given: dict[str, Any] | None = None,
        **changes: Any,
    ) -> None:
        """`given` goes to the Trainer, and `changes` to `TrainingArguments`."""
        self.job = job
        self.after_optimizer: Callable[[], None] = lambda: None
        args = training_arguments(job, output_dir, **changes)
        given = dict(given or {})
        if job.options.get("optimizer") == "optimizer_cls_and_kwargs":
            given["optimizer_cls_and_kwargs"] = optimizer_settings(job)
        elif job.options.get("optimizer") == "given":
            optimizer = self._job_optimizer(model.to(args.device))
            given["optimizers"] = (optimizer, schedule_for(job, optimizer))
        super().__init__(model=model, args=args, train_dataset=dataset, **given)
        self.history = StepLog(self)
        self.remove_callback(PrinterCallback)
        self.add_callback(SeedDropout(job))
        self.add_callback(self.history)
        # No training argument reaches the scaler.
        start_scaler(self.accelerator.scaler, job)

    def _job_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return optimizer_for(self.job, parameter_groups(self.job, model.named_parameters()))

    def create_optimizer(self, model: torch.nn.Module | None = None) -> torch.optim.Optimizer:
        """The Trainer's own optimizer has no momentum and no decay of biases, so it takes a trait to choose it."""
        if self.job.options.get("optimizer"):
            super().create_optimizer(*([] if model is None else [model]))
        self.optimizer: Any = self.optimizer or self._job_optimizer(model or self.model)
        self.after_optimizer()
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.job.lr_factors:
            return super().create_scheduler(num_training_steps, optimizer)
        self.lr_scheduler: Any = self.lr_scheduler or schedule_for(self.job, optimizer or self.optimizer)
        return self.lr_scheduler

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self.history.micro_batch_losses.append(loss)
        return loss

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        if self.job.shuffle or "train_sampling_strategy" in FIELDS:
            return super()._get_train_sampler(*args, **kwargs)
        return SequentialSampler(self.train_dataset)
