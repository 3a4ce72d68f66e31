"""Under ZeRO-3, the backward pass of a leaf module raises if its input needs no gradient, as after frozen embeddings.

The leaf's hook then fires before the module's backward pass. It gives each freed parameter an empty gradient, to which
the real one cannot be added. Run with `torchrun --nproc-per-node 1 leaf_module_is_freed_early.py`; on a CPU, set
DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_modules


class Leaf(torch.nn.Sequential):
    pass


model = torch.nn.Sequential(Leaf(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))
set_z3_leaf_modules(model, [Leaf])
config = {"train_batch_size": 1, "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

engine.backward(engine(torch.ones(1, 4, device=engine.device)).sum())
