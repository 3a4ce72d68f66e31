"""With ShardedGradScaler and a fused optimizer, only the rank that overflowed skips the step (torch 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 fused_step_ignores_other_ranks.py

The ranks agree on an overflow in `unscale_`, which `step` does not call for an optimizer that unscales by itself.
"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

dist.init_process_group("gloo")
for fused in (False, True):
    shard = torch.ones(1, requires_grad=True)
    optimizer, scaler = torch.optim.AdamW([shard], fused=fused), ShardedGradScaler("cpu", init_scale=4.0)
    scaler.scale(shard.sum() * (torch.inf if dist.get_rank() else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    print(
        f"fused={fused}, rank {dist.get_rank()}: weight {shard.item():.3f} of 1.000, scale {scaler.get_scale()} of 2.0"
    )
dist.destroy_process_group()
