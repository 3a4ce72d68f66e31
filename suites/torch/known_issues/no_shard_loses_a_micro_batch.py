"""Under FSDP's NO_SHARD, a weight that has just been unfrozen loses its gradient from under `no_sync` (torch 2.16).

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 no_shard_loses_a_micro_batch.py
"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy

dist.init_process_group("gloo")
layer = torch.nn.Linear(1, 1)
model = FSDP(layer, device_id=torch.device("cpu"), use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD)
for trainable in (False, True):
    layer.weight.requires_grad_(trainable)
    model.zero_grad()
    with model.no_sync():
        model(torch.ones(1)).backward()
    model(torch.ones(1)).backward()
print(f"the weight's gradient is {layer.weight.grad.item()}, and should be 2.0")
dist.destroy_process_group()
