"""`zero.Init(module=...)` promises a model as if it had been built in the context, but leaves its buffers on the CPU.

The engine does not move such a model either. Run with `torchrun --nproc-per-node 1 zero_init_leaves_buffers.py`, on a
GPU.
"""

import deepspeed
import torch

deepspeed.init_distributed()
config = {"train_batch_size": 1, "zero_optimization": {"stage": 3}}
model = torch.nn.Linear(2, 2)
model.register_buffer("gain", torch.ones(2))
deepspeed.zero.Init(module=model, config_dict_or_path=config)
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

assert model.gain.device == engine.device, f"the engine is on {engine.device}, and the buffer on {model.gain.device}"
