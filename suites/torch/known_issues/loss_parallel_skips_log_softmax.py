"""Under `loss_parallel`, the backward pass of `log_softmax` hands its gradient on unchanged (torch 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 loss_parallel_skips_log_softmax.py

That is right only inside `cross_entropy`, whose own backward pass makes up for it.
"""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

dist.init_process_group("gloo")
whole = torch.zeros(1, 4, requires_grad=True)
split = distribute_tensor(whole.detach(), dist.init_device_mesh("cpu", (2,)), [Shard(1)]).requires_grad_()
whole.log_softmax(1).sum().backward()
with loss_parallel():
    split.log_softmax(1).sum().full_tensor().backward()
seen = split.grad.full_tensor()
dist.destroy_process_group()
assert torch.allclose(seen, whole.grad), f"the gradient is {seen.tolist()}, and not {whole.grad.tolist()}"
