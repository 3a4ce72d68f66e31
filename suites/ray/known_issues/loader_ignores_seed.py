"""On more than one worker, `prepare_data_loader` shuffles alike whatever the seed (Ray 2.61).

    python loader_ignores_seed.py

It puts in a `DistributedSampler` with the seed 0, so neither the loader's generator nor `enable_reproducibility`
changes the order. Ray's context is a stand-in here, so that no instance has to start.
"""

from unittest import mock

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

context = mock.Mock(get_world_size=lambda: 2, get_world_rank=lambda: 0)
orders = []
with (
    mock.patch.object(ray.train, "get_context", lambda: context),
    mock.patch.multiple(dist, get_world_size=context.get_world_size, get_rank=context.get_world_rank),
):
    for seed in (1, 2):
        ray.train.torch.enable_reproducibility(seed)
        loader = DataLoader(range(16), shuffle=True, generator=torch.Generator().manual_seed(seed))
        orders.append([batch.item() for batch in ray.train.torch.prepare_data_loader(loader, move_to_device=False)])
assert orders[0] != orders[1], f"both seeds give {orders[0]}"
