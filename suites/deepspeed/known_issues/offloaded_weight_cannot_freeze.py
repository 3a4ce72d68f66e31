"""Under ZeRO-3 with only the parameters offloaded, a step raises if one was frozen after the engine was made.

Its gradient is replaced by zeros on the CPU, and the other gradients are on the GPU.
Run with `torchrun --nproc-per-node 1 offloaded_weight_cannot_freeze.py`, on a GPU.
"""

import deepspeed
import torch

model = torch.nn.Linear(4, 4)
config = {"train_batch_size": 1, "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

model.bias.requires_grad_(False)
engine.backward(engine(torch.ones(1, 4, device=engine.device)).sum())
engine.step()
