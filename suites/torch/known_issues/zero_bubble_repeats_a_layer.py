"""The zero-bubble schedule raises if a stage calls a module twice (torch 2.16).

    torchrun --nproc-per-node 1 --master-addr 127.0.0.1 zero_bubble_repeats_a_layer.py

It finds the weights' gradients group by group, and one group frees a part of the graph that another needs.
torch 2.8 to 2.10 raise earlier: a rank sends to itself between its two stages, which gloo cannot do.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

dist.init_process_group("gloo")
block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
parts = [nn.Linear(4, 4), nn.Sequential(block, block)]
stages = [PipelineStage(part, index, 2, torch.device("cpu")) for index, part in enumerate(parts)]
x = torch.randn(2, 4)
ScheduleInterleavedZeroBubble(stages, 2, loss_fn=nn.functional.mse_loss).step(x, target=x)
dist.destroy_process_group()
