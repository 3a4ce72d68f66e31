"""With `dispatch_batches`, `set_epoch` never reaches a batch sampler, so every epoch has the order of the first.

    python dispatcher_skips_batch_sampler.py

Accelerate's usual loader calls the batch sampler's `set_epoch`, and the one that dispatches does not.
"""

from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader


class Batches(list[list[int]]):
    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


batches = Batches([[0, 1], [2, 3]])
accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
accelerator.prepare(DataLoader(range(4), batch_sampler=batches)).set_epoch(1)
print("the batch sampler's epoch should be 1, and is", batches.epoch)
raise SystemExit(batches.epoch != 1)
