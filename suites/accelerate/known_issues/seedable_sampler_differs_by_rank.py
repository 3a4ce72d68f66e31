"""After `set_seed(device_specific=True)`, the seedable sampler shuffles differently on each rank (accelerate 1.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 seedable_sampler_differs_by_rank.py

Without a `data_seed` it takes the rank's own seed. Each rank then takes its share of another order.
"""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed

settings = DataLoaderConfiguration(use_seedable_sampler=True)
accelerator = Accelerator(cpu=not torch.cuda.is_available(), dataloader_config=settings)
set_seed(0, device_specific=True)
loader = accelerator.prepare(torch.utils.data.DataLoader(range(64), 8, shuffle=True))
seen = accelerator.gather(torch.cat(list(loader))).unique()
accelerator.end_training()
assert len(seen) == 64, f"an epoch has {len(seen)} of the 64 samples"
