"""A schedule's `frequency` counts micro-batches, so under accumulation it steps too often. Run: python FILE"""

from typing import Any

import torch
from lightning import LightningModule, Trainer


class Scheduled(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        schedule = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule | {"frequency": 2}}

    def training_step(self, batch: float) -> torch.Tensor:
        return self.weight * batch


module = Scheduled()
Trainer(accelerator="cpu", max_steps=4, accumulate_grad_batches=2, barebones=True).fit(module, [1.0] * 8)
steps = module.lr_schedulers().last_epoch
assert steps == 2, f"with a frequency of 2, the schedule stepped {steps} times in 4 steps"
