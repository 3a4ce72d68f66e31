"""With a static graph, DDP fails an internal assertion if the first backward pass is not synced. Run: python FILE

The Trainer's `accumulate_grad_batches` leads to the same pass.
"""

import torch
from lightning import Fabric
from lightning.fabric.strategies import DDPStrategy

fabric = Fabric(accelerator="cpu", devices=1, strategy=DDPStrategy(static_graph=True))
fabric.launch()
model = fabric.setup_module(torch.nn.Linear(1, 1))
with fabric.no_backward_sync(model):
    fabric.backward(model(torch.ones(1)).sum())
