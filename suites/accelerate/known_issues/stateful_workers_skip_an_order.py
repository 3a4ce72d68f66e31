"""Resumed at an epoch's end, a stateful loader with workers takes the order of the epoch after next (accelerate 1.16).

    python stateful_workers_skip_an_order.py

Loading the state runs the seedable sampler to its end, which moves it past the epoch that `set_epoch` gave it.
"""

import torch
from accelerate import Accelerator, DataLoaderConfiguration

configuration = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True, data_seed=0)
accelerator = Accelerator(cpu=True, dataloader_config=configuration)
unbroken, resumed = (
    accelerator.prepare(torch.utils.data.DataLoader(range(8), shuffle=True, num_workers=1)) for _ in range(2)
)
list(unbroken)
resumed.load_state_dict(unbroken.state_dict())
orders = []
for loader in (resumed, unbroken):
    loader.set_epoch(1)
    orders.append([batch.item() for batch in loader])
assert orders[0] == orders[1], f"the second epoch is {orders[0]} after resuming, and {orders[1]} in an unbroken run"
