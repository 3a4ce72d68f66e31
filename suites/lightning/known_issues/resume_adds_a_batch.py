"""With `max_steps`, resuming from an epoch's end trains on one more batch of that epoch. Run: python FILE"""

import tempfile

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Reader(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen: list[tuple[int, int]] = []

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        self.seen.append((self.current_epoch, int(batch)))
        return self.weight * 1


def seen(folder: str, checkpoint: str | None) -> list[tuple[int, int]]:
    reader, saving = Reader(), ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = Trainer(accelerator="cpu", max_steps=6, callbacks=saving, logger=False, enable_progress_bar=False)
    trainer.fit(reader, DataLoader(range(3)), ckpt_path=checkpoint)
    return reader.seen


with tempfile.TemporaryDirectory() as folder:
    unbroken, resumed = seen(folder, None)[3:], seen(folder, f"{folder}/epoch=0.ckpt")
assert resumed == unbroken, f"the epochs and samples are {resumed} after resuming, and {unbroken} otherwise"
