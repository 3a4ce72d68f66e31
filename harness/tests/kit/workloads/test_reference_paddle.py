"""The NumPy reference against Paddle's float64 autograd and optimizers."""

import shutil
from pathlib import Path

import pytest

from support.runs import Project

SUITE = Path(__file__).parents[4] / "suites/paddle"

CHECK = """
import numpy as np
import paddle
import pytest
from model import Transformer, loss_sum
from optimizers import optimizer_for

from trainmatrix_kit import AdamW, Job, Sgd, Workload, traits
from trainmatrix_kit.job import Adam
from trainmatrix_kit.workloads.reference import reference

paddle.set_default_dtype("float64")


def backward(model, step):
    sums = [loss_sum(model(paddle.to_tensor(one.tokens)), paddle.to_tensor(one.labels)) for one in step.batches]
    loss = sum(sums) / paddle.to_tensor(float(step.labels))
    loss.backward()
    return loss.item()


def job_with(*chosen, **changes):
    job = Job(strategy="", precision="fp32", devices=1, accelerator="cpu", seed=5, **changes)
    return traits.with_traits(job, chosen)


JOBS = {
    "standard": job_with(),
    "other sizes": job_with(workload=Workload(vocabulary=23, length=7, width=12, heads=3, blocks=3)),
    **{trait.name: job_with(trait) for trait in traits.MODELS if trait != traits.UNFROZEN},
    "all": job_with(*traits.MODELS, traits.CHECKPOINTING),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=list(JOBS))
def test_gradients(job):
    model, step = Transformer(job), next(job.schedule())
    loss = backward(model, step)

    initial = job.initial_weights() | job.initial_buffers()
    weights = {name: value.astype(np.float64) for name, value in initial.items()}
    (batch,) = step.batches
    expected_loss, gradients = job.workload.loss_and_gradients(weights, batch.tokens, batch.labels)
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-13)
    seen = {name: parameter for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert seen.keys() == gradients.keys()
    for name, parameter in seen.items():
        expected = gradients[name] if name.startswith("embed.tokens") else gradients[name].T
        np.testing.assert_allclose(parameter.grad.numpy(), expected, rtol=0, atol=1e-13)


# Paddle holds an optimizer's settings in float32, so these are all numbers that it holds exactly.
ADAM = {"lr": 1 / 128, "betas": (7 / 8, 63 / 64), "eps": 1 / 32, "weight_decay": 1 / 8}
OPTIMIZERS = {"sgd": Sgd(lr=1 / 8, momentum=7 / 8), "adamw": AdamW(**ADAM), "adam": Adam(**ADAM)}


@pytest.mark.parametrize("chosen", [(), (*traits.MODELS, traits.GROUPS)], ids=["standard", "traits"])
@pytest.mark.parametrize("settings", OPTIMIZERS.values(), ids=list(OPTIMIZERS))
def test_training(settings, chosen):
    job = job_with(*chosen, optimizer=settings, lr_decay=0.0, batch_size=8, accumulation=2 if chosen else 3)
    model = Transformer(job)
    optimizer = optimizer_for(job, settings.lr, model)
    losses = []
    model.set_trainable(job.unfrozen_after(), trainable=False)
    for step in job.schedule():
        for event in job.events_before(step.index):
            model.set_trainable(event.tensors, trainable=True)
        losses.append(backward(model, step))
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)

    expected = reference(job)
    np.testing.assert_allclose(losses, expected.losses, rtol=1e-13)
    for name, weight in model.weights().items():
        np.testing.assert_allclose(weight, expected.weights[name], rtol=0, atol=1e-13)
"""


@pytest.mark.frameworks
def test_the_reference_is_what_paddle_computes_in_float64(tmp_path):
    with Project(tmp_path, "venv") as project:
        folder = project.suite("exact", 'image = "paddle"\n[matrix]', CHECK)
        for module in ("model.py", "observe.py", "optimizers.py", "options.py"):
            shutil.copy(SUITE / module, folder)
        ended = project.run()
        assert ended.returncode == 0, ended.stdout
        (cell,) = project.cells().values()
        assert [check["outcome"] for check in cell["checks"]] == ["passed"] * 15
