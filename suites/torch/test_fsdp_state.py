"""Ways to save and load FSDP's state that the common checks do not take."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel

from trainmatrix_kit import pytorch


@pytest.mark.cells("*/fsdp/fp32/2")
def test_full_optimizer_state(cell):
    """The whole optimizer state, which Accelerate and Lightning save, is the one that was trained."""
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


@pytest.mark.cells("*/fsdp/fp32/2")
def test_loads_few_rows(cell):
    """The default planner loads a sharded checkpoint in which the last rank has no row of a tensor."""
    device, folder = pytorch.join_ranks(cell.accelerator), cell.directory("checkpoint")

    def layer_of(value):
        layer = torch.nn.Linear(4, 1, bias=False)
        torch.nn.init.constant_(layer.weight, value)
        model = FullyShardedDataParallel(layer, device_id=device)
        optimizer = torch.optim.Adam(model.parameters(), lr=value)
        return model, optimizer, dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    *_, saved = layer_of(1.0)
    dcp.save(saved, checkpoint_id=folder)
    model, optimizer, state = layer_of(2.0)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert model(torch.ones(4, device=device)).item() == 4.0
    assert optimizer.param_groups[0]["lr"] == 1.0


@pytest.mark.cells("*/fsdp/fp32/2")
def test_saves_asynchronously(cell):
    """`async_save` with its defaults writes a sharded state dict."""
    device, folder = pytorch.join_ranks(cell.accelerator), cell.directory("checkpoint")
    model = FullyShardedDataParallel(torch.nn.Linear(4, 4), device_id=device)
    group = torch.distributed.new_group(backend="gloo")
    saved = dcp.async_save(get_model_state_dict(model), checkpoint_id=folder, process_group=group).result()
    assert set(saved.state_dict_metadata) == {"weight", "bias"}


@pytest.mark.cells("*/fsdp/fp32/2")
def test_leaves_frozen_weights_out(cell):
    """Rank 0 gets the whole trainable weights, as in fine-tuning, and the other ranks get nothing."""
    layer = torch.nn.Linear(4, 4)
    layer.weight.requires_grad_(False)
    model = FullyShardedDataParallel(layer, device_id=pytorch.join_ranks(cell.accelerator), use_orig_params=True)
    # Where this frees them, the state dict would crash the rank.
    with FullyShardedDataParallel.summon_full_params(model, writeback=False, offload_to_cpu=True):
        kept = all(parameter.untyped_storage().size() for parameter in model.parameters())
    assert kept, "FSDP freed the whole weights when it moved them to the CPU"
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
    assert list(get_model_state_dict(model, options=options)) == ([] if cell.rank else ["bias"])
