"""With `round_robin_gradients`, `safe_get_full_fp32_param` returns pieces of other parameters.

The option reorders ZeRO's flat buffer, and the links to the master weights assume the original order.
Run with `torchrun --nproc-per-node 2 round_robin_misplaces_masters.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch

model = torch.nn.ParameterList(torch.full((4,), float(number)) for number in range(4))
zero = {"stage": 2, "reduce_bucket_size": 100, "round_robin_gradients": True}
config = {"train_batch_size": 2, "zero_optimization": zero}
deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

found = [deepspeed.utils.safe_get_full_fp32_param(parameter)[0].item() for parameter in model]
assert found == [0, 1, 2, 3], f"the parameters are 0, 1, 2 and 3, and safe_get_full_fp32_param returns {found}"
