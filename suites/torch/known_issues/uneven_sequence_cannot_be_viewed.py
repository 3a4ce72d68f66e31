"""A sequence that is gathered from uneven shards makes the next linear layer raise (torch 2.8 to 2.10).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 uneven_sequence_cannot_be_viewed.py

The gather cuts its padding off without a copy, while the DTensor keeps the strides of a contiguous tensor.
"""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor

mesh = dist.init_device_mesh("cpu", (2,))
layer = distribute_module(torch.nn.Linear(4, 4), mesh)
layer(distribute_tensor(torch.ones(2, 3, 4), mesh, [Shard(1)]).redistribute(mesh, [Replicate()]))
dist.destroy_process_group()
