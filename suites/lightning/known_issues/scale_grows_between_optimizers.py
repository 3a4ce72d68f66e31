"""The loss scale is updated after each optimizer, so the second one unscales by the wrong scale. Run: python FILE"""

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision


class TwoOptimizers(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.weights = torch.nn.ParameterList([torch.zeros(()), torch.zeros(())])

    def configure_optimizers(self) -> list[torch.optim.SGD]:
        return [torch.optim.SGD([weight], lr=1.0) for weight in self.weights]

    def training_step(self, batch: float) -> None:
        self.manual_backward(self.weights[0] + self.weights[1])
        for optimizer in self.optimizers():
            optimizer.step()


module, precision = TwoOptimizers(), MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=1))
Trainer(accelerator="cpu", max_epochs=1, plugins=precision, barebones=True).fit(module, [0.0])
weights = [weight.item() for weight in module.weights]
assert weights == [-1, -1], f"the weights are {weights}, and both gradients were 1"
