"""`loss.backward()` on a loss of two forward passes leaves ZeRO-2 without gradients, and its step raises `KeyError: 0`.

The engine takes the second output's hook for a nested backward pass. `engine.backward(loss)` works.
Run with `torchrun --nproc-per-node 1 backward_through_two_forwards.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch

model = torch.nn.Linear(2, 2)
config = {"train_batch_size": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

x = torch.ones(1, 2, device=engine.device)
(engine(x).sum() + engine(x).sum()).backward()
engine.step()
