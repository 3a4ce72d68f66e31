"""`zero_to_fp32` refuses a ZeRO-1 checkpoint of bf16 with fp32 accumulation, whose optimizer does not save its stage.

Run with `torchrun --nproc-per-node 1 bf16_optimizer_cannot_export.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import tempfile

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

model = torch.nn.Linear(2, 2)
config = {
    "train_batch_size": 1,
    "bf16": {"enabled": True},
    "data_types": {"grad_accum_dtype": "fp32"},
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 100},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

with tempfile.TemporaryDirectory() as folder:
    engine.save_checkpoint(folder)
    get_fp32_state_dict_from_zero_checkpoint(folder)
