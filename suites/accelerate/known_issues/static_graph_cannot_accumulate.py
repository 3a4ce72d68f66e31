"""With `static_graph`, the first backward pass of `accumulate` fails an assertion inside DDP (torch 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 static_graph_cannot_accumulate.py

DDP reduces after a static graph's first pass even under `no_sync`, for which it has not prepared.
"""

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs

handlers = [DistributedDataParallelKwargs(static_graph=True)]
accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2, kwargs_handlers=handlers)
model = accelerator.prepare(torch.nn.Linear(4, 4))
with accelerator.accumulate(model):
    accelerator.backward(model(torch.ones(4, device=accelerator.device)).sum())
accelerator.end_training()
