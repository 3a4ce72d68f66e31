"""Under ZeRO-1 and ZeRO-2, `safe_get_full_optimizer_state` raises for every parameter group but the first.

The links to the state are made once, after the first group's step, when the other groups have no state yet.
Run with `torchrun --nproc-per-node 1 second_group_has_no_state.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}])
config = {"train_batch_size": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

engine.backward(engine(torch.ones(1, 1, device=engine.device)).sum())
engine.step()
deepspeed.utils.safe_get_full_optimizer_state(model.weight, "exp_avg")
deepspeed.utils.safe_get_full_optimizer_state(model.bias, "exp_avg")
