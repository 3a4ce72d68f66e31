"""`BaseFinetuning` freezes before DDP wraps the model, so what it unfreezes is never reduced and the ranks drift apart.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 finetuning_is_not_reduced.py
"""

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch.utils.data import DataLoader


class Line(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.head.parameters(), lr=0.1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(batch + self.global_rank)).sum()


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module: Line) -> None:
        self.freeze(module.backbone)

    def finetune_function(self, module: Line, epoch: int, optimizer: torch.optim.SGD) -> None:
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


module = Line()
trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=[Unfreeze()], barebones=True)
trainer.fit(module, DataLoader(torch.ones(2, 1)))
weights = module.all_gather(module.backbone.weight).flatten().tolist()
assert weights[0] == weights[1], f"the ranks' weights are {weights}"
