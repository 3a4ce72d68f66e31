"""A prepared loader's `set_epoch` does not reach a batch sampler of the user's (accelerate 1.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 batch_sampler_misses_epoch.py

The shard that wraps the batch sampler has no `set_epoch`. With `dispatch_batches` it is missed in one process too.
"""

import torch
from accelerate import Accelerator


class Batches:
    batch_size, epoch = 1, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return 4


batches = Batches()
accelerator = Accelerator(cpu=not torch.cuda.is_available())
accelerator.prepare(torch.utils.data.DataLoader(range(4), batch_sampler=batches)).set_epoch(1)
accelerator.end_training()
assert batches.epoch == 1, f"the batch sampler is still in epoch {batches.epoch}"
