"""On CPU ranks, FSDP's full optimizer state has Adam's second moment in the place of its first (torch 2.8 to 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 fsdp_moments_overwritten.py

Both are gathered into one buffer, and the `.cpu()` that should copy each out makes no copy of a CPU tensor.
"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

dist.init_process_group("gloo")
model = FSDP(torch.nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=True)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(4)).sum().backward()
optimizer.step()
state = FSDP.optim_state_dict(model, optimizer)
if dist.get_rank() == 0:
    print("exp_avg should be 0.1, and is", state["state"]["weight"]["exp_avg"][0, 0].item())
dist.destroy_process_group()
