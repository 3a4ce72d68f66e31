"""A stateful loader that shuffles does not resume in the order in which it was saved (accelerate 1.16).

    python stateful_loader_forgets_order.py

Its state has the number of batches, and not the state of the default sampler's generator.
"""

import torch
from accelerate import Accelerator, DataLoaderConfiguration

accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
torch.manual_seed(0)
loader = accelerator.prepare(torch.utils.data.DataLoader(range(16), shuffle=True))
list(loader)
second_epoch = iter(loader)
next(second_epoch)
state = loader.state_dict()
rest = [batch.item() for batch in second_epoch]

torch.manual_seed(0)
loader = accelerator.prepare(torch.utils.data.DataLoader(range(16), shuffle=True))
loader.load_state_dict(state)
loader.set_epoch(1)
resumed = [batch.item() for batch in loader]
assert resumed == rest, f"the epoch goes on with {resumed} after resuming, and with {rest} in an unbroken run"
