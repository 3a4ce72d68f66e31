"""In fp16 without ZeRO, the engine divides the gradients by a loss scale that it never multiplied the loss by.

Run with `torchrun --nproc-per-node 1 fp16_loss_is_never_scaled.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

# This only lets the engine start on a CPU without fp16 instructions. On a GPU it is true anyway.
get_accelerator().is_fp16_supported = lambda: True

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {"train_batch_size": 1, "gradient_clipping": 0.0, "fp16": {"enabled": True, "initial_scale_power": 10}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)

engine.backward(engine(torch.ones(1, 1, dtype=torch.float16, device=engine.device)).sum())
engine.step()
assert model.weight.item() == -1.0, f"a gradient of 1 at a rate of 1 moved the weight by {model.weight.item()}"
