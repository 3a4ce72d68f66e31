"""Fused SGD with momentum raises when a parameter gets its first gradient later than the others (torch 2.8 to 2.16).

    python fused_sgd_late_gradient.py

It creates momentum buffers only if no parameter has one. Without `fused=True` this script ends well.
"""

import torch

early, late = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([early, late], lr=0.1, momentum=0.9, fused=True)
early.backward()
optimizer.step()
late.backward()
optimizer.step()
