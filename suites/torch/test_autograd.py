"""Gradients of layers and operators that the workload lacks, each against a plain way to compute the same."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainmatrix_kit import pytorch, traits
from trainmatrix_kit.checks import require
from trainmatrix_kit.comparison import UPDATE_BOUNDS, number, relative_error
from trainmatrix_kit.traits import with_traits

pytestmark = pytest.mark.cells("*/single/fp32/1")

RANDOM_LAYERS = {
    "dropout": nn.Dropout(),
    "channel_dropout": nn.Dropout1d(),
    "alpha_dropout": nn.AlphaDropout(),
    "attention_dropout": lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "gumbel_softmax": functional.gumbel_softmax,
    "rrelu": nn.RReLU(),
}


def differences(cell, what, function, plain):
    """Both take a batch of sequences and a matrix, whose gradient is compared."""
    gradients = []
    for one in (function, plain):
        torch.manual_seed(cell.seed)
        x, weight, upstream = (torch.randn(shape) for shape in ((4, 6, 8), (8, 8), (4, 6, 8)))
        device = pytorch.device_of(cell.accelerator)
        weight = (weight.to(device) / 3).requires_grad_()
        one(x.to(device), weight).backward(upstream.to(device))
        gradients.append(weight.grad.cpu().numpy())
    error, (limit, _) = relative_error(*gradients), UPDATE_BOUNDS["fp32"]
    return [] if error <= limit else [f"{what}, the gradient is off by {number(error)} (limit {number(limit)})"]


@pytest.mark.parametrize("name", RANDOM_LAYERS)
def test_saves_random_layer(cell, trials, name):
    """A random layer has the same gradient whether its activations are kept, computed again or copied."""

    def plain(x, weight, saving=nullcontext):
        with saving():
            return RANDOM_LAYERS[name](x @ weight)

    ways = {
        "with a checkpoint": partial(checkpoint, plain, use_reentrant=False),
        "with a reentrant checkpoint": partial(checkpoint, plain, use_reentrant=True),
        "with hooks that copy what is saved": partial(
            plain, saving=partial(torch.autograd.graph.saved_tensors_hooks, torch.clone, lambda saved: saved)
        ),
    }
    with pytorch.memory_for(with_traits(trials.job(), [traits.DIRTY_MEMORY])):
        require([line for what, way in ways.items() for line in differences(cell, what, way, plain)])


def test_scan(cell):
    """A recurrence through `scan` has the gradient of a loop, also in a weight that its step closes over."""
    scan = pytest.importorskip("torch._higher_order_ops.scan").scan

    def step(weight, state, x):
        state = torch.tanh(state @ weight + x)
        return state, state.clone()

    def scanned(xs, weight):
        return scan(lambda state, x: step(weight, state, x), torch.zeros_like(xs[0]), xs)[1]

    def looped(xs, weight):
        states = [torch.zeros_like(xs[0])]
        for x in xs:
            states.append(step(weight, states[-1], x)[0])
        return torch.stack(states[1:])

    require(differences(cell, "with scan", scanned, looped))


def test_cond(cell):
    """Each branch of `cond` has the gradient of an `if`, also in a weight that it closes over."""

    def branches(weight):
        return (lambda x: torch.tanh(x @ weight), lambda x: (x @ weight).sin())

    def conditional(x, weight):
        return sum(torch.cond(x.sum() * sign > 0, *branches(weight), (x * sign,)) for sign in (1, -1))

    def plain(x, weight):
        return sum(branches(weight)[bool(x.sum() * sign <= 0)](x * sign) for sign in (1, -1))

    require(differences(cell, "with cond", conditional, plain))
