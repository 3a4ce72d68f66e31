"""Under ZeRO-3, the `safe_set_full` functions raise if the number of ranks does not divide a parameter's size.

They cut a shard of the padded length from the value, which has no padding, so the last rank reads past its end.
Run with `torchrun --nproc-per-node 2 zero3_cannot_set_padded_shards.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch

model = torch.nn.Linear(3, 1, bias=False)
config = {"train_batch_size": 2, "zero_optimization": {"stage": 3, "reduce_bucket_size": 100}}
deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

deepspeed.utils.safe_set_full_fp32_param(model.weight, deepspeed.utils.safe_get_full_fp32_param(model.weight))
