"""A pipeline's checkpoint restores the whole engine, and its layers load under another topology."""

from collections.abc import Mapping
from dataclasses import replace

import deepspeed
import numpy as np
import pytest
import torch
from batches import windows
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
from engines import configuration, join_ranks
from pipelines import pipeline_of

from trainmatrix_kit.checks import require
from trainmatrix_kit.frameworks.deepspeed_engine import basic_optimizer, loss_scale, master_weights, why_unbuildable
from trainmatrix_kit.phrases import listed
from trainmatrix_kit.pytorch import Transformer, arrays

ONE_CYCLE = {
    "cycle_first_step_size": 10,
    "cycle_min_lr": 1e-3,
    "cycle_max_lr": 1e-2,
    "cycle_momentum": True,
    "cycle_min_mom": 0.85,
    "cycle_max_mom": 0.99,
}


def one_cycle_engine(job):
    module = pipeline_of(Transformer(job), stages=2)
    # On a GPU this is DeepSpeed's fused Adam, which it compiles.
    adam = {"lr": 1e-3, "weight_decay": 3e-7, "torch_adam": job.accelerator != "cuda"}
    config = configuration(job) | {
        "optimizer": {"type": "Adam", "params": adam},
        "scheduler": {"type": "OneCycle", "params": ONE_CYCLE},
    }
    return deepspeed.initialize(model=module, model_parameters=list(module.parameters()), config=config)[0]


def flattened(value, name):
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {path: leaf for key, item in items for path, leaf in flattened(item, f"{name}[{key}]").items()}
    return {name: value.detach().cpu().double().numpy().copy() if torch.is_tensor(value) else value}


def state_of(engine):
    parts = {
        "weights": engine.module.state_dict(),
        "master weights": master_weights(engine),
        "optimizer": basic_optimizer(engine).state_dict(),
        "scheduler": engine.lr_scheduler.state_dict(),
        "steps": engine.global_steps,
        "loss scale": loss_scale(engine) if engine.fp16_enabled() else None,
    }
    return {path: leaf for name, part in parts.items() for path, leaf in flattened(part, name).items()}


def differences(first, second):
    return [
        name
        for name in first | second
        if name not in first or name not in second or not np.array_equal(first[name], second[name])
    ]


@pytest.mark.cells("*/pipeline/fp32/4", "*/pipeline-zero1/fp16/4", "*/pipeline-zero1/bf16/4")
def test_pipeline_engine_checkpoint(cell, trials):
    """A new engine loads a trained one's weights, optimizer state and scheduler state, and goes on as that one does."""
    if cell.accelerator == "cuda" and (reason := why_unbuildable("fused_adam", cuda=True)):
        pytest.skip(reason)
    join_ranks(cell.accelerator)
    job, folder = trials.job(batch_size=8, accumulation=2, steps=3, growth_interval=2), cell.directory("checkpoint")
    trained = one_cycle_engine(job)
    momenta = []
    for window in windows(trained, job):
        trained.train_batch(iter(window))
        momenta.append(trained.get_mom()[0][0])
    trained.save_checkpoint(str(folder))
    saved = state_of(trained)

    loaded = one_cycle_engine(replace(job, resume_from=folder))
    to_restore = differences(saved, state_of(loaded))
    loaded.load_checkpoint(str(folder))
    lost = differences(saved, state_of(loaded))
    for engine in (trained, loaded):
        engine.train_batch(iter(next(windows(engine, replace(job, steps=job.steps + 1)))))
    drifted = differences(state_of(trained), state_of(loaded))

    cell.record(momenta=momenta, **{"values compared": len(saved), "that differed before loading": len(to_restore)})
    assert len(set(momenta)) == job.steps, f"the schedule did not cycle the momentum: {momenta}"
    for part in ("weights", "optimizer[state]", "optimizer[param_groups]", "scheduler"):
        assert any(name.startswith(part) for name in to_restore), f"a new engine already had the trained {part}"
    assert not lost, f"after loading, {len(lost)} of {len(saved)} values differ from those saved: {listed(lost)}"
    assert not drifted, f"one step after loading, {len(drifted)} values differ: {listed(drifted)}"


@pytest.mark.cells("*/pipeline/fp32/4")
@pytest.mark.parametrize(("before", "after"), [(1, 4), (2, 2), (4, 2)], ids=["1x4-to-4x1", "2x2-to-2x2", "4x1-to-2x2"])
def test_pipeline_module_changes_topology(cell, trials, before, after):
    """Saved with one number of stages and loaded with another, every layer is equal within 1e-7."""
    join_ranks(cell.accelerator)
    job, folder = trials.job(), cell.directory("layers")
    saved_module = pipeline_of(Transformer(job), before)
    # An engine would set this, and a module has no default. With it, the replicas share the writing.
    saved_module.checkpoint_parallel_write_pipeline = True
    saved_module.save_state_dict(str(folder), checkpoint_engine=TorchCheckpointEngine())
    cell.barrier()

    model = Transformer(replace(job, resume_from=folder))
    module = pipeline_of(model, after)
    module.load_state_dir(str(folder), checkpoint_engine=TorchCheckpointEngine())
    own = set(module.parameters())
    by_rank = cell.gather(arrays((name, value) for name, value in model.named_parameters() if value in own))

    cell.record(**{"tensors by rank": [len(weights) for weights in by_rank]})
    wrong = []
    for name, saved in job.initial_weights().items():
        errors = {rank: np.abs(weights[name] - saved).max() for rank, weights in enumerate(by_rank) if name in weights}
        if len(errors) != cell.devices // after:
            wrong.append(f"{name} is on {len(errors)} ranks, and there are {cell.devices // after} replicas")
        wrong += [f"{name} on rank {rank} is off by {error:.1e}" for rank, error in errors.items() if not error <= 1e-7]
    require(wrong[:6])
