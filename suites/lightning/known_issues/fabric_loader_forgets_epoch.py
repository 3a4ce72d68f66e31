"""Fabric's loader counts epochs from 0 after `fabric.load`, and overrides the user's `set_epoch`. Run: python FILE

So a stateful loader goes on at the right position in the order of the wrong epoch.
"""

import tempfile
from typing import Any

from lightning import Fabric
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

fabric = Fabric(accelerator="cpu", devices=1)


def new_loader() -> Any:
    return fabric.setup_dataloaders(StatefulDataLoader(range(8), sampler=DistributedSampler(range(8), 1, 0)))


saved, loaded = new_loader(), new_loader()
list(saved)
second_epoch = iter(saved)
next(second_epoch)
with tempfile.TemporaryDirectory() as folder:
    fabric.save(f"{folder}/checkpoint", {"loader": saved})
    fabric.load(f"{folder}/checkpoint", {"loader": loaded})
loaded.sampler.set_epoch(1)
unbroken, resumed = ([int(sample) for sample in rest] for rest in (second_epoch, loaded))
assert resumed == unbroken, f"the epoch goes on with {resumed} after resuming, and with {unbroken} otherwise"
