"""FSDP's whole optimizer state, which Accelerate and Lightning save. The common checks use its sharded one."""

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from trainmatrix_kit import pytorch


@pytest.mark.cells("*/fsdp/fp32/2")
def test_full_optimizer_state(cell):
    device = pytorch.join_ranks(cell.accelerator)
    model = FullyShardedDataParallel(torch.nn.Linear(4, 4), device_id=device, use_orig_params=True)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.999))
    # Every element's gradient is 1.
    model(torch.ones(4, device=device)).sum().backward()
    optimizer.step()
    state = cell.gather(FullyShardedDataParallel.optim_state_dict(model, optimizer))[0]["state"]["weight"]
    for name, expected in (("exp_avg", 0.1), ("exp_avg_sq", 0.001)):
        seen = state[name].flatten().tolist()
        assert seen == pytest.approx([expected] * 16), f"the saved {name} is {seen[0]:.3g}, and not {expected}"
