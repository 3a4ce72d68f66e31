"""Tensor parallelism makes frozen weights trainable (torch 2.8 to 2.10).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 parallelize_unfreezes.py

It wraps each tensor in a new parameter, and does not carry `requires_grad` over.
"""

import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

mesh = dist.init_device_mesh("cpu", (2,))
layers = {
    "parallelize_module": parallelize_module(torch.nn.Linear(4, 4).requires_grad_(False), mesh, ColwiseParallel()),
    "distribute_module": distribute_module(torch.nn.Linear(4, 4).requires_grad_(False), mesh),
}
dist.destroy_process_group()
unfrozen = [name for name, layer in layers.items() if layer.weight.requires_grad]
assert not unfrozen, f"unfrozen by {' and '.join(unfrozen)}"
