"""A convolutional classifier under Lightning's Trainer."""

import argparse

import lightning
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int, required=True)
parser.add_argument("--precision", default="32-true")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3), nn.ReLU())
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.25), nn.Linear(16 * 5 * 5, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.head(self.features(batch[0])), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]


lightning.seed_everything(args.seed)
data = torch.utils.data.TensorDataset(torch.randn(256, 1, 16, 16), torch.randint(10, (256,)))
lightning.Trainer(
    devices=args.devices,
    strategy="ddp",
    precision=args.precision,
    accumulate_grad_batches=2,
    gradient_clip_val=0.5,
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
).fit(Classifier(), torch.utils.data.DataLoader(data, 16 // args.devices, shuffle=True))
