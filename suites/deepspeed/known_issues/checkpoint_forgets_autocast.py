"""DeepSpeed's activation checkpointing computes again without the autocast that its `torch_autocast` turned on.

So the gradients belong to other activations than the loss did, and `non_reentrant_checkpoint` raises.
Run with `torchrun --nproc-per-node 1 checkpoint_forgets_autocast.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch

dtypes: list[torch.dtype] = []


class Checkpointed(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return deepspeed.checkpointing.checkpoint(self.compute, x)

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        y = super().forward(x)
        dtypes.append(y.dtype)
        return y


model = Checkpointed(2, 2)
config = {"train_batch_size": 1, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

engine.backward(engine(torch.ones(1, 2, device=engine.device, requires_grad=True)).sum())
assert dtypes == [torch.bfloat16] * 2, f"the two passes computed in {dtypes}"
