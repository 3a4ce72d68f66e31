"""On gloo, `reduce_scatter_tensor` sums when it is asked to average (torch 2.8; not 2.9).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 gloo_sums_for_average.py

FSDP2 averages its gradients with it, so on CPU ranks they are too large by the number of shards.
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
share = torch.empty(1)
dist.reduce_scatter_tensor(share, torch.ones(dist.get_world_size()), op=dist.ReduceOp.AVG)
dist.destroy_process_group()
assert share.item() == 1, f"the average of ones is {share.item():g}"
