"""With FSDP, `ignore_frozen_params` raises on the ranks that get no part of a full state dict (torch 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 frozen_weights_of_fsdp.py

With `cpu_offload` only rank 0 gets the tensors, and every rank tries to remove the frozen ones.
"""

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

dist.init_process_group("gloo")
layer = torch.nn.Linear(4, 4)
layer.weight.requires_grad_(False)
model = FSDP(layer, device_id=torch.device("cpu"), use_orig_params=True)
get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True))
dist.destroy_process_group()
