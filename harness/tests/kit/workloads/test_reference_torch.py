"""The NumPy reference against torch's float64 autograd and optimizers."""

import pytest

from support.runs import Project

CHECK = """
from dataclasses import replace

import numpy as np
import pytest
import torch

from trainmatrix_kit import Adam, AdamW, Job, Sgd, Workload, pytorch, traits
from trainmatrix_kit.workloads.reference import reference

STANDARD = Job(strategy="", precision="fp32", devices=1, accelerator="cpu", seed=5)
OTHER = Workload(
    vocabulary=23, length=7, width=12, heads=3, hidden=20, blocks=3, norm_epsilon=1e-3,
    tied=[("embed.tokens.weight", "head.out.weight"), [f"blocks.{index}.mlp.up.weight" for index in range(3)]],
    frozen=["embed.positions.weight", "blocks.1.norm1.bias"],
)


@pytest.mark.parametrize("workload", [Workload(), OTHER], ids=["default", "other"])
@pytest.mark.parametrize("optimizer", [Sgd(), AdamW()], ids=["sgd", "adamw"])
@pytest.mark.parametrize("changes", [{}, {"clip": 0.3, "batch_size": 8, "accumulation": 3}], ids=["plain", "clipped"])
def test_equal(optimizer, changes, workload):
    compare(replace(STANDARD, optimizer=optimizer, workload=workload, **changes))


@pytest.mark.parametrize("optimizer", [Sgd(), AdamW(), Adam()], ids=["sgd", "adamw", "adam"])
@pytest.mark.parametrize("experts", [0, 8])
@pytest.mark.parametrize("chosen", [traits.MODELS, (traits.TIED, traits.BUFFERS, traits.LORA)], ids=["models", "lora"])
@pytest.mark.parametrize("zeros", [False, True])
def test_equal_with_traits(optimizer, experts, chosen, zeros):
    job = replace(STANDARD, samples=48, optimizer=optimizer, workload=Workload(experts=experts), zero_if_unused=zeros)
    others = [traits.GROUPS, traits.CLIPPING, traits.EVALUATION, traits.FUSED_ATTENTION, traits.CHECKPOINTING]
    compare(traits.with_traits(replace(job, lr_factors=(0.5, 1.0, 0.25, 2.0)), [*chosen, *others]))


def compare(job):
    workload = job.workload
    model = pytorch.Transformer(job).double()
    optimizer = pytorch.optimizer_for(job, pytorch.parameter_groups(job, model.named_parameters()))
    scheduler = pytorch.schedule_for(job, optimizer)
    events = pytorch.Events(job=job, model=model, wrapped=model, forward=model, save=None, read=None)
    losses, norms = [], []
    for step in job.schedule():
        events.before(step.index)
        optimizer.zero_grad()
        sums = [pytorch.loss_sum(model(torch.tensor(one.tokens)), torch.tensor(one.labels)) for one in step.batches]
        loss = sum(sums) / step.labels
        loss.backward()
        for parameter in model.parameters():
            if job.zero_if_unused and parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip or 1e9).item())
        optimizer.step()
        scheduler.step()

    expected = reference(job)
    np.testing.assert_allclose(losses, expected.losses, rtol=1e-13)
    np.testing.assert_allclose(events.evaluations, expected.evaluations, rtol=1e-13)
    np.testing.assert_allclose(norms, expected.gradient_norms, rtol=1e-12)
    assert [name for name, _ in model.named_parameters()] == list(workload.shapes)
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(parameter.detach().numpy(), expected.weights[name], rtol=0, atol=1e-13)
"""


@pytest.mark.frameworks
def test_the_reference_is_what_torch_computes_in_float64(tmp_path):
    with Project(tmp_path, "venv") as project:
        project.suite("exact", 'image = "accelerate"\n[matrix]', CHECK)
        ended = project.run()
        assert ended.returncode == 0, ended.stdout
        (cell,) = project.cells().values()
        assert [check["outcome"] for check in cell["checks"]] == ["passed"] * 32
