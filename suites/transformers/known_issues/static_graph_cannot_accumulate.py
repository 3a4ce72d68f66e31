"""With `static_graph`, DDP fails an internal assertion if its first backward pass is under `no_sync`.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 static_graph_cannot_accumulate.py

The Trainer does that with `ddp_static_graph` and gradient accumulation, unless `sync_each_batch` is set.
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), static_graph=True)
with model.no_sync():
    model(torch.ones(4)).sum().backward()
dist.destroy_process_group()
