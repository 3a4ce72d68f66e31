"""The Trainer's callbacks that average weights, against the mean of the weights that training passed through."""

import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

from trainmatrix_kit.checks import require
from trainmatrix_kit.comparison import UPDATE_BOUNDS, number, relative_error

pytestmark = pytest.mark.cells("*/trainer-single/fp32/1")

#: Each ends training after four epochs of two steps.
LIMITS = {"max_epochs": {"max_epochs": 4}, "max_steps": {"max_epochs": -1, "max_steps": 8}}


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4, bias=False)
        self.at_epoch_start, self.after_step = [], []

    def weight(self):
        return self.layer.weight.detach().cpu().clone()

    def on_train_epoch_start(self):
        self.at_epoch_start.append(self.weight())

    def on_train_batch_end(self, *_):
        self.after_step.append(self.weight())

    def training_step(self, batch):
        return (self.layer(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fitted(cell, callback, limit):
    torch.manual_seed(cell.seed)
    module, quiet = Regression(), dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = Trainer(accelerator=cell.accelerator, devices=1, callbacks=[callback], **LIMITS[limit], **quiet)
    trainer.fit(module, DataLoader(torch.randn(8, 4), batch_size=4))
    return module


def differences(module, averaged):
    initial, (limit, _) = module.at_epoch_start[0], UPDATE_BOUNDS["fp32"]
    error = relative_error((module.weight() - initial).numpy(), (torch.stack(averaged).mean(0) - initial).numpy())
    return [] if error <= limit else [f"the averaged update is off by {number(error)} (limit {number(limit)})"]


@pytest.mark.parametrize("limit", LIMITS)
def test_stochastic_weight_averaging(cell, limit):
    """Training ends with the mean of the weights at the start of each epoch from the second on."""
    module = fitted(cell, callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2, device=None), limit)
    require(differences(module, module.at_epoch_start[1:]))


@pytest.mark.parametrize("limit", LIMITS)
def test_weight_averaging(cell, limit):
    """Training ends with the mean of the weights after each step."""
    if not hasattr(callbacks, "WeightAveraging"):
        pytest.skip("this release has no WeightAveraging")
    module = fitted(cell, callbacks.WeightAveraging(), limit)
    require(differences(module, module.after_step))
