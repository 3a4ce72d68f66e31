"""An optimizer's state that is both full and flattened cannot be loaded with the options that made it (torch 2.16).

    python full_flat_state_cannot_load.py

The loader unflattens the given state, and then compares it with the optimizer's own, which it has flattened.
"""

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.AdamW(model.parameters())
options = StateDictOptions(full_state_dict=True, flatten_optimizer_state_dict=True)
state = get_optimizer_state_dict(model, optimizer, options=options)
set_optimizer_state_dict(model, optimizer, state, options=options)
