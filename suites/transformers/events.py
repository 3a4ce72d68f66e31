"""Carries out a job's events by the Trainer's own means, and finds the loss of its evaluations."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from models import LanguageModel
from torch.utils.data import ConcatDataset
from transformers import Trainer, TrainerCallback

from trainmatrix_kit import Job, traits
from trainmatrix_kit.pytorch import Samples, loss_sum
from trainmatrix_kit.workloads import IGNORE


def checkpoints_folder(job: Job) -> Path | None:
    """A Trainer has one folder for all its checkpoints. It is that of the last save, which a job may resume from."""
    return job.save_to or next((event.folder for event in reversed(job.events) if event.folder and event.step), None)


def evaluation(job: Job) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of the Trainer, and the training arguments, that the job's evaluations need."""
    if not any(event.kind == "evaluate" for event in job.events):
        return {}, {}
    samples = Samples(job, len(job.evaluation_batch().tokens))
    if job.options.get("compute_metrics"):
        # The last batch is filled up with repeats, which the Trainer must leave out.
        given, batch_size = {"eval_dataset": samples, "compute_metrics": MeanLoss()}, 7
    else:
        # `eval_loss` is a mean of the batches' means, so each device gets all samples as one batch.
        given, batch_size = {"eval_dataset": ConcatDataset([samples] * job.devices)}, len(samples)
    at_start = any(event.kind == "evaluate" for event in job.events_before(0))
    return given, {"per_device_eval_batch_size": batch_size, "eval_on_start": at_start}


class MeanLoss:
    """A `compute_metrics`, for all predictions at once or batch by batch."""

    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def __call__(self, prediction: Any, compute_result: bool = True) -> dict[str, float]:
        logits, labels = torch.as_tensor(prediction.predictions[0]), torch.as_tensor(prediction.label_ids)
        self.total += float(loss_sum(logits, labels))
        self.count += int((labels != IGNORE).sum())
        mean = self.total / self.count
        if compute_result:
            self.total, self.count = 0.0, 0
        return {"mean": mean}


class Events(TrainerCallback):
    def __init__(self, job: Job, model: LanguageModel, trainer: Trainer) -> None:
        self.job, self.model, self.trainer = job, model, trainer
        self.evaluations: list[float] = []
        self._micro_batch = 0

    def freeze(self) -> None:
        self._train(self.job.unfrozen_after(), trainable=False)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.freeze()
        for event in self.job.events_before(0):
            if event.folder:
                # The Trainer writes a whole checkpoint only after a step.
                self.trainer.save_model(str(event.folder))

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._micro_batch = 0
        for event in self.job.events_before(state.global_step):
            if event.kind == "unfreeze":
                self._train(event.tensors, trainable=True)
            elif event.kind == "read":
                weights = self.trainer.accelerator.get_state_dict(self.trainer.model_wrapped)
                if self.trainer.optimizer.state_dict() and weights:
                    self.model.witness.observed.add(traits.STATE_READ.name)

    def on_substep_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._micro_batch += 1
        if any(event.kind == "evaluate" for event in self.job.events_before(state.global_step, self._micro_batch)):
            self.trainer.evaluate()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        kinds = {event.kind for event in self.job.events_before(state.global_step)}
        control.should_save |= "save" in kinds
        control.should_evaluate |= "evaluate" in kinds
        if self.job.steps < len(self.job.lr_factors):
            # The Trainer was told the length of the whole schedule, of which this job is the first part.
            control.should_training_stop |= state.global_step == self.job.steps

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        written = Path(args.output_dir, f"checkpoint-{state.global_step}", "trainer_state.json")
        for event in self.job.events_before(state.global_step):
            if event.folder and state.is_world_process_zero:
                # The check looks for a file in each save's own folder.
                shutil.copy(written, event.folder)

    def on_evaluate(self, *_: Any, metrics: dict[str, float], **__: Any) -> None:
        self.evaluations.append(metrics["eval_mean" if self.job.options.get("compute_metrics") else "eval_loss"])

    def _train(self, names: Iterable[str], *, trainable: bool) -> None:
        for name in names:
            layer, _, attribute = name.rpartition(".")
            getattr(self.model.get_submodule(layer), attribute).requires_grad_(trainable)
