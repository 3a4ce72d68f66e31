"""A job's events, by the Trainer's own means: its validation loop, callbacks and checkpoint plugins."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import options
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from trainmatrix_kit import Job, traits


def validation_settings(job: Job) -> dict[str, Any]:
    """The longest interval that meets every "evaluate" event. The sanity check is the one before the first step."""
    events = [event for event in job.events if event.kind == "evaluate"]
    if not job.has(traits.EVALUATION) and not job.has(traits.EVALUATION_IN_WINDOW):
        return {"limit_val_batches": 0, "num_sanity_val_steps": 0}
    if job.has(traits.EVALUATION_IN_WINDOW):
        interval = 1
    elif any(event.step % job.steps_per_epoch for event in events):
        interval = job.accumulation
    else:
        interval = job.samples // job.batch_size
    return {"val_check_interval": interval, "num_sanity_val_steps": -1 if job.has(traits.EVALUATION) else 0}


def steps_per_update(job: Job) -> int:
    """`global_step` counts the steps of every optimizer."""
    return 2 if job.has(options.TWO_OPTIMIZERS) else 1


def checkpoint_in(folder: Path) -> Path:
    """A `ModelCheckpoint` goes on saving at multiples of its interval, and the first file is the event's."""
    return min(folder.glob("*.ckpt"))


def callbacks(job: Job) -> list[Callback]:
    found: list[Callback] = [Hooks(job), *[Finetuning(job)] * job.has(options.FINETUNING)]
    saves = {event.step: event.folder for event in job.events if event.folder and not job.has(options.SAVE_IN_HOOK)}
    for step, folder in (saves | ({job.steps: job.save_to} if job.save_to else {})).items():
        when: dict[str, Any] = {"every_n_train_steps": step * steps_per_update(job)}
        if job.has(options.SAVE_AT_EPOCH_END) and step % job.steps_per_epoch == 0:
            when = {"every_n_epochs": step // job.steps_per_epoch, "save_on_train_epoch_end": True}
        if step:
            found.append(ModelCheckpoint(folder, "{step:03}", save_top_k=-1, **when))
    return found


def _set_trainable(module: Any, names: Iterable[str], *, trainable: bool) -> None:
    for name in names:
        module.model.get_parameter(name).requires_grad_(trainable)


class Hooks(Callback):
    def __init__(self, job: Job) -> None:
        self.job = job

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if not self.job.has(options.FINETUNING):
            # Only now, as DDP never reduces a tensor that was frozen when it wrapped the model.
            _set_trainable(module, self.job.unfrozen_after(), trainable=False)
        self._save(trainer, module)

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        for event in self.job.events_before(*module.position):
            if event.kind == "unfreeze" and not self.job.has(options.FINETUNING):
                _set_trainable(module, event.tensors, trainable=True)
            elif event.kind == "read":
                strategy = trainer.strategy
                if any([strategy.lightning_module_state_dict(), *map(strategy.optimizer_state, trainer.optimizers)]):
                    module.model.witness.observed.add(traits.STATE_READ.name)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.job.has(options.SAVE_IN_HOOK):
            self._save(trainer, module)

    def _save(self, trainer: Trainer, module: Any) -> None:
        for event in self.job.events_before(*module.position):
            if event.folder:
                trainer.save_checkpoint(event.folder / "checkpoint.ckpt")


class Finetuning(BaseFinetuning):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def freeze_before_training(self, module: Any) -> None:
        self.freeze(self._layers(module, self.job.unfrozen_after()))

    def finetune_function(self, module: Any, epoch: int, optimizer: Any) -> None:
        for event in self.job.events_before(epoch * self.job.steps_per_epoch):
            self.make_trainable(self._layers(module, event.tensors))

    def _layers(self, module: Any, tensors: Iterable[str]) -> list[Any]:
        return [module.model.get_submodule(name.rpartition(".")[0]) for name in tensors]


class SlowDisk(TorchCheckpointIO):
    """For `AsyncCheckpointIO`. It writes when training has ended, so a save that shares memory with it is wrong."""

    def __init__(self) -> None:
        self.wrote_in_background = False
        self._ready = threading.Event()

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if threading.current_thread() is not threading.main_thread():
            self.wrote_in_background = True
            # Limited, as a release may make training wait for a save.
            self._ready.wait(2)
        super().save_checkpoint(*args, **kwargs)

    def release(self, *_: Any) -> None:
        self._ready.set()
