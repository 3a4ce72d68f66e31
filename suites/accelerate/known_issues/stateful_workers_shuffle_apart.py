"""A stateful loader with workers shuffles its first epoch before the ranks agree on an order (accelerate 1.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 stateful_workers_shuffle_apart.py

`prepare` reads the loader's state, which starts the workers. Ranks with different seeds then lose and repeat samples.
"""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed

settings = DataLoaderConfiguration(use_stateful_dataloader=True)
accelerator = Accelerator(cpu=not torch.cuda.is_available(), dataloader_config=settings)
set_seed(0, device_specific=True)
loader = accelerator.prepare(torch.utils.data.DataLoader(range(64), 8, shuffle=True, num_workers=1))
seen = accelerator.gather(torch.cat(list(loader))).unique()
accelerator.end_training()
assert len(seen) == 64, f"the first epoch has {len(seen)} of the 64 samples"
