"""`zero.Init(module=...)` promises a model as if it had been built in the context, but does not cast it.

The engine then trains in fp32, although its configuration asks for bf16.
Run with `torchrun --nproc-per-node 1 zero_init_keeps_fp32.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch

deepspeed.init_distributed()
config = {"train_batch_size": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
model = torch.nn.Embedding(2, 2)
deepspeed.zero.Init(module=model, config_dict_or_path=config)
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

dtype = engine(torch.tensor([0], device=engine.device)).dtype
assert dtype == torch.bfloat16, f"the model computed in {dtype}"
