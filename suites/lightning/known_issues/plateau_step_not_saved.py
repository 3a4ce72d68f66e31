"""`ModelCheckpoint` saves a step before `ReduceLROnPlateau` has seen it, and resuming loses it. Run: python FILE"""

import tempfile
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


class Plateau(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step", "monitor": "flat"}}

    def training_step(self, batch: float) -> torch.Tensor:
        self.log("flat", 1.0)
        return self.weight * batch


def last_rate(folder: str, checkpoint: str | None) -> float:
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = Trainer(accelerator="cpu", max_steps=4, callbacks=saving, logger=False, enable_progress_bar=False)
    trainer.fit(Plateau(), [1.0] * 8, ckpt_path=checkpoint)
    return trainer.optimizers[0].param_groups[0]["lr"]


with tempfile.TemporaryDirectory() as folder:
    unbroken, resumed = last_rate(folder, None), last_rate(folder, f"{folder}/step=2.ckpt")
assert resumed == unbroken, f"the rate ends at {resumed} after resuming, and at {unbroken} otherwise"
