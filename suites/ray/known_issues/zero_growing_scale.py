"""In a step in which the loss scale grows, ZeRO halves the gradients (deepspeed 0.20).

    DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 --master-addr 127.0.0.1 zero_growing_scale.py

It raises the scale first, and then divides by it. On a GPU, leave the variable out.
"""

import deepspeed
import torch

from trainmatrix_kit.frameworks import deepspeed_engine

deepspeed_engine.prepare_cpu("fp16", print)
config = {
    "train_batch_size": 1,
    "gradient_clipping": 0.0,
    "fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 64},
    "zero_allow_untested_optimizer": True,
}
layer = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(layer.weight)
engine = deepspeed.initialize(model=layer, optimizer=torch.optim.SGD(layer.parameters(), lr=1), config=config)[0]
for _ in range(3):
    engine.backward(engine(torch.ones(1, dtype=torch.float16, device=engine.device)).sum())
    engine.step()
assert layer.weight.item() == -3, f"three gradients of 1 took the weight to {layer.weight.item()}"
