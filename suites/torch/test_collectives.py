"""The collectives that FSDP2 stands on."""

import pytest
import torch
import torch.distributed as dist

from trainmatrix_kit import pytorch


@pytest.mark.cells("*/fsdp2/fp32/2")
def test_reduce_scatter_averages(cell):
    """Each rank gets the mean of its share, and not the sum."""
    device = pytorch.join_ranks(cell.accelerator)
    share, own = torch.empty(1, device=device), torch.full((cell.devices,), 1.0 + cell.rank, device=device)
    dist.reduce_scatter_tensor(share, own, op=dist.ReduceOp.AVG)
    assert share.item() == 1.5, f"the average of 1 and 2 is {share.item():g}"
