"""With `static_graph`, DDP fails an internal assertion if its first backward pass is under `no_sync` (torch 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 static_graph_under_no_sync.py

Gradient accumulation begins that way.
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(4, 4), static_graph=True)
with model.no_sync():
    model(torch.ones(4)).sum().backward()
dist.destroy_process_group()
