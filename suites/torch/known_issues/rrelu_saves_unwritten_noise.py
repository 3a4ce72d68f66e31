"""RReLU saves its slopes before it draws them, so a checkpoint gives it a wrong gradient (torch 2.16).

Run: python FILE
"""

import torch
from torch.utils.checkpoint import checkpoint

x = torch.full((8,), -1.0, requires_grad=True)
output = checkpoint(torch.nn.RReLU(), x, use_reentrant=False)
output.sum().backward()
assert torch.allclose(x.grad, -output), f"the gradient is {x.grad.tolist()}, and the slopes were {(-output).tolist()}"
