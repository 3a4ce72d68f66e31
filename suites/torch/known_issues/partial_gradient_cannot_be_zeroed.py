"""With `foreach`, `zero_grad(set_to_none=False)` raises for a norm under SequenceParallel (torch 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 partial_gradient_cannot_be_zeroed.py

The norm's gradients are partial sums. `zero_` takes those, and `_foreach_zero_` does not.
Fused optimizers use the latter too.
"""

import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

dist.init_process_group("gloo")
norm = parallelize_module(torch.nn.LayerNorm(4), dist.init_device_mesh("cpu", (2,)), SequenceParallel())
optimizer = torch.optim.SGD(norm.parameters(), foreach=True)
norm(torch.randn(1, 2, 4)).to_local().sum().backward()
optimizer.zero_grad(set_to_none=False)
dist.destroy_process_group()
