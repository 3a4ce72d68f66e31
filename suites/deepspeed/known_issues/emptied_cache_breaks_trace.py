"""Under ZeRO-3, `empty_partition_cache` can break the trace of a module that reads its child's weight, as LoRA's do.

A save or a load leaves small parameters whole while the trace is recorded. Once they are freed, the read makes the
weight an external parameter of the module, which the trace lacks. A long prefetch hides the mismatch.
Run with `torchrun --nproc-per-node 1 emptied_cache_breaks_trace.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import tempfile

import deepspeed
import torch


class Reader(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x).to(self.second.weight.dtype))


model = torch.nn.Sequential(Reader())
config = {"train_batch_size": 1, "zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": 0}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

with tempfile.TemporaryDirectory() as folder:
    engine.save_checkpoint(folder)
for _ in range(4):
    engine.backward(engine(torch.ones(1, 4, device=engine.device)).sum())
    engine.step()
    engine.empty_partition_cache()
