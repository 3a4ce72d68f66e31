"""In a step in which the loss scale grows, ZeRO divides the gradients by the new scale, which halves them.

Run with `torchrun --nproc-per-node 1 growing_scale_halves_the_step.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

# This only lets the engine start on a CPU without fp16 instructions. On a GPU it is true anyway.
get_accelerator().is_fp16_supported = lambda: True

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {
    "train_batch_size": 1,
    "gradient_clipping": 0.0,
    "fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100},
    "zero_allow_untested_optimizer": True,
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)

moves = []
for _ in range(4):
    before = model.weight.item()
    engine.backward(engine(torch.ones(1, 1, dtype=torch.float16, device=engine.device)).sum())
    engine.step()
    moves.append(before - model.weight.item())
assert moves == [1, 1, 1, 1], f"gradients of 1 at a rate of 1 moved the weight by {moves}"
