"""Under manual optimization, validation between two micro-batches clears the first one's gradient. Run: python FILE"""

import torch
from lightning import LightningModule, Trainer


class Manual(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def training_step(self, batch: float, batch_idx: int) -> None:
        self.manual_backward(self.weight * batch)
        if batch_idx == 1:
            self.optimizers().step()

    def validation_step(self, batch: float) -> None:
        pass


module = Manual()
Trainer(accelerator="cpu", max_epochs=1, val_check_interval=1, barebones=True).fit(module, [6.0, 2.0], [0.0])
assert module.weight == -8, f"the weight is {module.weight.item()}, and the two gradients make it -8"
