"""A compiled layer inside FSDP raises if it is traced while its parameters have sharded gradients.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 compile_meets_sharded_gradient.py
"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

dist.init_process_group("gloo")
layer = torch.nn.Sequential(torch.nn.Linear(4, 4))
layer.compile(backend="aot_eager")
model = FullyShardedDataParallel(torch.nn.Sequential(layer), device_id=torch.device("cpu"), use_orig_params=True)
# The second shape makes it compile again.
for rows in (2, 3):
    model(torch.ones(rows, 4)).sum().backward()
