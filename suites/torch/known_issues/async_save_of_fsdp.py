"""`async_save` raises on FSDP's sharded state dict (torch 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 async_save_of_fsdp.py

The default stager calls `new_empty`, which a ShardedTensor lacks. With `storage_writer=FileSystemWriter(...)` it saves.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

dist.init_process_group("gloo")
model = FSDP(torch.nn.Linear(4, 4), device_id=torch.device("cpu"))
dcp.async_save(get_model_state_dict(model), checkpoint_id="checkpoint").result()
dist.destroy_process_group()
