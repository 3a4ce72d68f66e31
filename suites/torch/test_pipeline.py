"""What would leave a pipeline's other stages waiting, if the common checks tried it."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

from trainmatrix_kit import pytorch


@pytest.mark.cells("*/pipeline/fp32/2")
def test_zero_bubble_repeats_a_layer(cell):
    """Each rank has both stages of a pipeline, whose second calls its layers twice."""
    device = pytorch.join_ranks(cell.accelerator)
    group = pytorch.mesh(device.type, replica=cell.devices, stage=1)["stage"].get_group()
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(block, block)).to(device)
    whole, x = copy.deepcopy(model), torch.randn(2, 4, device=device)
    stages = [PipelineStage(part, index, 2, device, group=group) for index, part in enumerate(model)]
    ScheduleInterleavedZeroBubble(stages, 2, loss_fn=nn.functional.mse_loss).step(x, target=x)
    nn.functional.mse_loss(whole(x), x).backward()
    for seen, expected in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(seen.grad, expected.grad)
