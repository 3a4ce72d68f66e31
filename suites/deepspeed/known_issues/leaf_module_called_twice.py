"""Under ZeRO-3, a leaf module that is called twice puts its gradients into one bucket twice, which fails an assertion.

Run with `torchrun --nproc-per-node 1 leaf_module_called_twice.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_modules


class Leaf(torch.nn.Sequential):
    pass


leaf = Leaf(torch.nn.Linear(4, 4))
model = torch.nn.Sequential(torch.nn.Linear(4, 4), leaf, leaf)
set_z3_leaf_modules(model, [Leaf])
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

engine.backward(engine(torch.ones(1, 4, device=engine.device)).sum())
