"""In bf16 or fp16 without ZeRO, `deepspeed.initialize` makes a torch optimizer take a step with zero gradients.

So weights decay once before training, and Adam's bias correction is a step ahead from then on.
Run with `torchrun --nproc-per-node 1 optimizer_steps_at_start.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1)
deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 1, "bf16": {"enabled": True}})

(master,) = optimizer.param_groups[0]["params"]
steps = int(optimizer.state[master].get("step", 0))
assert (steps, master.item()) == (0, 1.0), f"before training, Adam is at step {steps} and a 1 is {master.item():.3f}"
