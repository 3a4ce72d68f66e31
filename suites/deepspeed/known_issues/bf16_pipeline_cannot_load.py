"""A bf16 pipeline without ZeRO cannot load the checkpoint that it has just saved: `KeyError: 0`.

Its BF16_Optimizer expects a list of all replicas' states, as under ZeRO, and the engine hands it a single state.
Run with `torchrun --nproc-per-node 1 bf16_pipeline_cannot_load.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import tempfile

import deepspeed
import torch
from deepspeed.pipe import PipelineModule

deepspeed.init_distributed()
module = PipelineModule([torch.nn.Linear(2, 2)], num_stages=1)
config = {"train_batch_size": 1, "bf16": {"enabled": True}}
engine, *_ = deepspeed.initialize(model=module, optimizer=torch.optim.AdamW(module.parameters()), config=config)

with tempfile.TemporaryDirectory() as folder:
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
