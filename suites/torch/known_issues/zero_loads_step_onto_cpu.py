"""ZeroRedundancyOptimizer loads Adam's step count onto the CPU, and fused Adam raises unless it is on the GPU.

Run with `torchrun --nproc-per-node 1 zero_loads_step_onto_cpu.py`, on a GPU.
"""

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

dist.init_process_group("nccl")
weight = torch.nn.Parameter(torch.ones(4, device="cuda"))
weight.grad = torch.ones_like(weight)
optimizer = ZeroRedundancyOptimizer([weight], torch.optim.AdamW, fused=True)
optimizer.step()
optimizer.consolidate_state_dict()
optimizer.load_state_dict(optimizer.state_dict())
optimizer.step()
