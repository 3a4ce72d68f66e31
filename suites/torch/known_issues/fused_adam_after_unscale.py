"""After ShardedGradScaler's `unscale_`, as clipping needs it, a step of fused Adam raises (torch 2.16).

    torchrun --nproc-per-node 1 --master-addr 127.0.0.1 fused_adam_after_unscale.py

That scaler's overflow flag has one dimension, and Adam subtracts it from step counts that have none.
"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

dist.init_process_group("gloo")
shard = torch.ones(1, requires_grad=True)
optimizer, scaler = torch.optim.AdamW([shard], fused=True), ShardedGradScaler("cpu")
scaler.scale(shard.sum()).backward()
scaler.unscale_(optimizer)
scaler.step(optimizer)
dist.destroy_process_group()
