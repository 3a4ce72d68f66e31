"""Under ZeRO-3, `non_reentrant_checkpoint` raises: what it saves in the second forward pass are freed weights.

Run with `torchrun --nproc-per-node 2 zero3_frees_recomputed_weights.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch


class Checkpointed(torch.nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return deepspeed.checkpointing.non_reentrant_checkpoint(super().forward, x)


model = Checkpointed(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 4))
zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

engine.backward(engine(torch.ones(1, 4, device=engine.device, requires_grad=True)).sum())
