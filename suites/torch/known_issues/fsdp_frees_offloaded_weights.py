"""On CPU ranks, FSDP frees the whole weights when it is asked to move them to the CPU (torch 2.8; not 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 fsdp_frees_offloaded_weights.py

The move makes no copy of a CPU tensor. A full state dict asks for it and then reads them, and rank 0 dies of SIGSEGV.
"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

dist.init_process_group("gloo")
model = FSDP(torch.nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=True)
with FSDP.summon_full_params(model, writeback=False, offload_to_cpu=True):
    size = model.weight.untyped_storage().size()
dist.destroy_process_group()
assert size, "the whole weight has no memory"
