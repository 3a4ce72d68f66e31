"""`self.log(sync_dist=True)` averages the ranks' batch sizes as integers, so an epoch's mean comes out too large.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 logged_mean_truncates_its_weight.py
"""

import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader


class Constant(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("one", 1.0, batch_size=1 + self.global_rank, sync_dist=True)


trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_progress_bar=False)
(logged,) = trainer.validate(Constant(), DataLoader(torch.ones(2, 1)), verbose=False)
assert logged["one"] == 1, f"the mean of ones is {logged['one']}"
