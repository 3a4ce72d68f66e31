"""Under ZeRO-1, `zero_to_fp32` leaves out frozen parameters. The engine records them only from ZeRO-2 on.

Run with `torchrun --nproc-per-node 1 zero1_export_lacks_frozen.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import tempfile

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

model = torch.nn.Linear(2, 2)
model.bias.requires_grad_(False)
config = {"train_batch_size": 1, "zero_optimization": {"stage": 1, "reduce_bucket_size": 100}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW([model.weight]), config=config)

with tempfile.TemporaryDirectory() as folder:
    engine.save_checkpoint(folder)
    names = sorted(get_fp32_state_dict_from_zero_checkpoint(folder))
assert names == ["bias", "weight"], f"the consolidated state dict has only {names}"
