"""FSDP's `keep_low_precision_grads` raises for tied weights under `use_orig_params` (torch 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 low_precision_gradient_of_tied_weight.py

FSDP gets a bf16 gradient past torch's check of its dtype for a weight's first name, and not for its second.
"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision

dist.init_process_group("gloo")
layers = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 4, bias=False))
layers[1].weight = layers[0].weight
precision = MixedPrecision(param_dtype=torch.bfloat16, keep_low_precision_grads=True)
model = FSDP(layers, device_id=torch.device("cpu"), use_orig_params=True, mixed_precision=precision)
model(torch.ones(4)).sum().backward()
dist.destroy_process_group()
