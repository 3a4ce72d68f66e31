"""Resumed from a checkpoint that followed a batch, the Trainer does not call `on_train_epoch_start`. Run: python FILE

`GradientAccumulationScheduler` and `BaseFinetuning` act in that hook. So the rest of the epoch accumulates nothing, and
if the batch was an epoch's last, the layers that are due in the next epoch stay frozen.
"""

import tempfile

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import DataLoader


class Line(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(batch)).sum()


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module: Line) -> None:
        self.freeze(module.first)

    def finetune_function(self, module: Line, epoch: int, optimizer: torch.optim.SGD) -> None:
        if epoch == 1:
            self.make_trainable(module.first)


def fit(folder: str, checkpoint: str | None) -> tuple[int, bool]:
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    callbacks, module = [saving, GradientAccumulationScheduler({0: 2}), Unfreeze()], Line()
    trainer = Trainer(accelerator="cpu", max_steps=4, callbacks=callbacks, logger=False, enable_progress_bar=False)
    trainer.fit(module, DataLoader(torch.ones(4, 1)), ckpt_path=checkpoint)
    return trainer.accumulate_grad_batches, module.first.weight.requires_grad


with tempfile.TemporaryDirectory() as folder:
    unbroken, resumed = fit(folder, None), fit(folder, f"{folder}/step=2.ckpt")
assert resumed == unbroken, f"accumulation and trainability are {resumed} after resuming, and {unbroken} otherwise"
