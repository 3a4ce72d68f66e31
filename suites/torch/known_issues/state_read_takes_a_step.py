"""Reading the optimizer's state before the first step changes every later step of Adam (torch 2.8 to 2.16).

    python state_read_takes_a_step.py

`get_state_dict` creates the missing state by a step with zero gradients. Adam counts that step, so its corrections
for bias are those of a later step from then on.
"""

import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

for reads in (False, True):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    if reads:
        get_state_dict(model, optimizer)
    model(torch.ones(1)).backward()
    optimizer.step()
    print(f"state read: {reads}; the weight is {model.weight.item():.3f}, and should be -1.000")
