"""Differences between ZeRO configurations that the common checks cannot see."""

import deepspeed
import numpy as np
import options
import pytest
import torch
import torch.distributed as dist
from batches import windows
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state, safe_set_full_fp32_param
from engines import configuration, engine_for, join_ranks
from steps import take_step

from trainmatrix_kit.comparison import UPDATE_BOUNDS, number, relative_error
from trainmatrix_kit.job import Sgd
from trainmatrix_kit.pytorch import Transformer
from trainmatrix_kit.traits import with_traits
from trainmatrix_kit.workloads.reference import reference


@pytest.mark.cells("*/zero1/*/*[2468]")
def test_gradients_accumulate_whole(trials):
    """ZeRO-1 keeps whole gradients between micro-batches. `test_accumulation` requires that higher stages keep none."""
    job = trials.job(accumulation=2, steps=1)
    shares = [account.evidence.accumulated.elements / job.workload.trainable_count for account in trials.train(job)]
    trials.cell.record(**{"whole gradients by rank": [f"{share:.0%}" for share in shares]})
    assert set(shares) == {1}, f"the ranks keep {shares} of the gradients whole, and each should keep all"


@pytest.mark.cells("*/zero2-offload", "*/zero3-offload")
def test_offload_is_on(trials):
    """On CPU ranks a tensor's device cannot show offload, so this inspects the optimizer that DeepSpeed made."""
    job = trials.job()
    join_ranks(job.accelerator)
    optimizer = engine_for(job, Transformer(job)).optimizer
    for flag in ["cpu_offload"] if job.strategy == "zero2-offload" else ["offload_optimizer", "offload_param"]:
        assert getattr(optimizer, flag), f"ZeRO's optimizer does not offload: its {flag} is off"


@pytest.mark.cells("*/zero[123]/fp32/[24]")
def test_muon_sees_whole_gradients(trials):
    """Muon is not elementwise. A matrix that spans shards gets the update that its whole gradient gives."""
    muon = pytest.importorskip("deepspeed.runtime.zero.muon.original_muon")
    # One plain step of SGD, from which the reference's gradient can be read.
    job = trials.job(steps=1, optimizer=Sgd(lr=1.0))
    initial, stepped = job.initial_weights(), reference(job).weights
    config = configuration(job) | {"optimizer": {"type": "Muon", "params": {"lr": 0.1, "torch_adam": True}}}
    if job.strategy == "zero3":
        # ZeRO-3 refuses Muon with a reduce-scatter.
        config["zero_optimization"]["reduce_scatter"] = False
    join_ranks(job.accelerator)
    model, errors = Transformer(job), {}
    engine = deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=config)[0]
    with torch.compiler.set_stance("force_eager"):
        take_step(engine, job, next(windows(engine, job)), before=lambda _: None)
        for name, parameter in model.named_parameters():
            if parameter.use_muon:
                gradient = torch.from_numpy(initial[name] - stepped[name]).float().to(engine.device)
                expected = -0.1 * muon.muon_update(gradient, torch.zeros_like(gradient)).float().cpu().numpy()
                update = safe_get_full_fp32_param(parameter).detach().cpu().numpy() - initial[name]
                errors[name] = relative_error(update, expected)
    # Muon orthogonalizes in 16 bits.
    worst, (_, limit) = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf)), UPDATE_BOUNDS["bf16"]
    trials.cell.record(**{"largest error": errors[worst], "matrices": len(errors)})
    if not errors[worst] <= limit:
        pytest.fail(
            f"Muon's update of {worst} is off by {number(errors[worst])} (limit {number(limit)})", pytrace=False
        )


@pytest.mark.cells("*/zero[12]/fp32/1")
def test_reads_state_of_second_group(trials):
    """`safe_get_full_optimizer_state` gives the momentum of a parameter that is not in the first group."""
    job = trials.job(second_group=0.5, steps=1)
    join_ranks(job.accelerator)
    engine = engine_for(job, model := Transformer(job))
    take_step(engine, job, next(windows(engine, job)), before=lambda _: None)
    assert safe_get_full_optimizer_state(model.head.out.bias, "momentum_buffer").any(), "the momentum is all zeros"


@pytest.mark.cells("*/zero2/fp32/2")
def test_reads_masters_in_round_robin(trials):
    """`safe_get_full_fp32_param` gives each parameter's own value where ZeRO has reordered them."""
    job = with_traits(trials.job(), [options.ROUND_ROBIN])
    join_ranks(job.accelerator)
    parameters = list(engine_for(job, Transformer(job)).module.parameters())
    wrong = sum(not safe_get_full_fp32_param(parameter).equal(parameter) for parameter in parameters)
    assert not wrong, f"safe_get_full_fp32_param returns other values for {wrong} of {len(parameters)} parameters"


@pytest.mark.cells("*/zero3/fp32/2")
def test_writes_padded_shards(trials):
    """`safe_set_full_fp32_param` sets a parameter whose size the number of ranks does not divide."""
    job = trials.job()
    join_ranks(job.accelerator)
    engine = engine_for(job, Transformer(job))
    parameter = next(one for one in engine.module.parameters() if one.ds_numel % job.devices)
    value, raised, errors = safe_get_full_fp32_param(parameter) + 1, None, [None] * job.devices
    try:
        safe_set_full_fp32_param(parameter, value)
    except RuntimeError as error:
        raised = f"safe_set_full_fp32_param raises on rank {dist.get_rank()}: {error}"
    dist.all_gather_object(errors, raised)
    assert not any(errors), "\n".join(filter(None, errors))
    assert safe_get_full_fp32_param(parameter).equal(value), "the parameter does not have the value that was set"


@pytest.mark.cells("*/pipeline*/fp32/2")
def test_jobs_leave_no_groups(trials):
    """A pipeline's process groups end with its job, so a cell's NCCL communicators do not add up."""
    job, alive = trials.job(steps=1), []
    for _ in range(3):
        trials.adapter.train(job)
        alive.append(len(dist.distributed_c10d._world.pg_map))
    trials.cell.record(**{"process groups after each job": alive})
    assert len(set(alive)) == 1, f"the process groups grew from job to job: {alive}"
