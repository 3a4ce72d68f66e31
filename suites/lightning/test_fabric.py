"""Fabric computes exactly what plain torch computes."""

import numpy as np
import pytest
import torch
from lightning import Fabric
from lightning.fabric.plugins.environments import MPIEnvironment
from parity import train_plainly

from trainmatrix_kit import pytorch
from trainmatrix_kit.checks import require
from trainmatrix_kit.phrases import listed


def differences(trials, plain_loop):
    # Into a second shuffled epoch and with dropout, so that the sampler and the random state are compared too.
    job = trials.job(steps=6, shuffle=True, dropout=0.1, growth_interval=2)
    with_fabric = [account.weights for account in trials.train(job)]
    plain = [weights for share in trials.cell.gather(trials.adapter.launch(train_plainly, job)) for weights in share]
    initial, lines = job.initial_weights(), []
    for rank, (seen, expected) in enumerate(zip(with_fabric, plain, strict=True)):
        if unchanged := [name for name in initial if np.array_equal(seen[name], initial[name])]:
            lines.append(f"rank {rank}: {listed(unchanged)} never changed")
        if wrong := [name for name in initial if not np.array_equal(seen[name], expected[name])]:
            largest = max(np.abs(seen[name] - expected[name]).max() for name in wrong)
            lines.append(f"rank {rank}: {listed(wrong)} differ from those of {plain_loop}, by up to {largest:.1e}")
    trials.cell.record(**{"tensors compared": len(initial) * len(plain)})
    return lines


@pytest.mark.cells("*/single/*/1")
def test_same_as_plain_torch(trials):
    """The weights change, and end equal to those of a plain torch loop under the same autocast."""
    require(differences(trials, "a plain torch loop"))


@pytest.mark.cells("*/ddp/*/*[2468]", "*/ddp-spawn/*/*[2468]")
def test_same_as_plain_ddp(trials):
    """The weights change, and end bit-identical to plain DistributedDataParallel with a DistributedSampler."""
    require(differences(trials, "plain DDP"))


@pytest.mark.cells("*/ddp/fp32/2", "*/fsdp/fp32/2")
def test_checkpoint_restores_objects(trials):
    """`fabric.load` restores, in place, a schedule that was given to `fabric.save` beside the model."""
    path = trials.cell.directory("checkpoint") / "checkpoint"

    def save_and_load(fabric, job):
        model = fabric.setup_module(pytorch.Transformer(job))
        saved, loaded = (pytorch.schedule_for(job, pytorch.optimizer_for(job, model.parameters())) for _ in range(2))
        saved.optimizer.step()
        saved.step()
        fabric.save(path, {"model": model, "schedule": saved})
        fabric.load(path, {"model": model, "schedule": loaded})
        return saved.last_epoch, loaded.last_epoch

    [(saved, loaded)] = trials.adapter.launch(save_and_load, trials.job())
    if loaded != saved:
        require([f"the schedule was not restored: it was saved at step {saved}, and is at step {loaded} after loading"])


@pytest.mark.cells("*/fsdp/fp32/2")
def test_compiles_with_gradients(trials):
    """A layer inside FSDP can be compiled while its parameters hold gradients, as in a window without `no_sync`."""

    def two_passes(fabric, _):
        layer, rows = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(2, 4, device=fabric.device)
        model = fabric.setup_module(torch.nn.Sequential(layer))
        fabric.backward(model(rows).sum())
        layer.compile(backend="eager")
        fabric.backward(model(rows).sum())

    trials.adapter.launch(two_passes, trials.job())


@pytest.mark.cells("*/ddp-spawn/fp32/2")
def test_finds_no_cluster(cell):
    """Outside any launcher Fabric can be made, and does not take this process for a rank of MPI."""
    fabric = Fabric(accelerator=cell.accelerator, devices=cell.devices, strategy="ddp_spawn")
    assert not isinstance(fabric.strategy.cluster_environment, MPIEnvironment)
