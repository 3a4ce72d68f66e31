"""`scan` silently computes a wrong gradient for a weight that its step closes over (torch 2.8 to 2.12).

Run with `python scan_closure_gradient.py`.
"""

import torch
from torch._higher_order_ops.scan import scan

torch.manual_seed(0)
weight, xs = torch.randn(4, 4, requires_grad=True), torch.randn(3, 2, 4, requires_grad=True)


def step(state: torch.Tensor, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    state = torch.tanh(state @ weight + x)
    return state, state.clone()


states = [torch.zeros(2, 4)]
for x in xs:
    states.append(step(states[-1], x)[0])
(looped,) = torch.autograd.grad(torch.stack(states).sum(), weight)
(scanned,) = torch.autograd.grad(scan(step, states[0], xs)[1].sum(), weight)
torch.testing.assert_close(scanned, looped)
