"""In the epoch in which the Trainer resumes, `set_epoch` may miss the sampler, which gives the first epoch's order.

    python skipping_loses_the_epoch.py

Accelerate looks for the sampler only so many wrappers deep, and `skip_first_batches` adds one. That is too many for a
sampler or batch sampler of one's own on several ranks, and for any sampler with `dispatch_batches`. These are the calls
that the Trainer makes, as rank 0 of two.
"""

from accelerate import PartialState, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, DistributedSampler

PartialState(cpu=True)
epochs = []
for settings in ({"num_processes": 2, "process_index": 0}, {"dispatch_batches": True, "put_on_device": True}):
    sampler = DistributedSampler(range(8), num_replicas=1, rank=0)
    loader = prepare_data_loader(DataLoader(range(8), batch_size=2, sampler=sampler), **settings)
    skip_first_batches(loader, 1).set_epoch(1)
    print(f"with {settings} the sampler's epoch should be 1, and is {sampler.epoch}")
    epochs.append(sampler.epoch)
raise SystemExit(epochs != [1, 1])
