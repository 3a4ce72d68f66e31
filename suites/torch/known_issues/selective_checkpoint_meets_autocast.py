"""Under autocast, selective checkpointing raises for a layer that is called twice (torch 2.16). Run: python FILE

The second call takes its weights from autocast's cache. Its recomputation casts them anew, which is not expected.
"""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

kept = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
layer, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.ones(1, 4)
with torch.autocast("cpu", torch.bfloat16):
    for _ in range(2):
        x = checkpoint(layer, x, use_reentrant=False, context_fn=kept)
x.sum().backward()
