"""Under ZeRO-1 with `overlap_comm`, the hooks reduce gradients inside `no_sync`, and the next backward pass raises.

Run with `torchrun --nproc-per-node 1 overlap_ignores_no_sync.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch

model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
config = {"train_batch_size": 1, "zero_optimization": {"stage": 1, "reduce_bucket_size": 20, "overlap_comm": True}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

x = torch.ones(1, 4, device=engine.device)
with engine.no_sync():
    engine.backward(engine(x).sum())
engine.backward(engine(x).sum())
