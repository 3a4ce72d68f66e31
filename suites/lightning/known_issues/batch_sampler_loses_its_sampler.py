"""The distributed sampler that Lightning adds takes the place of the sampler inside a batch sampler. Run: python FILE

The same sampler is wrapped, and so obeyed, when it is given to the loader itself. The Trainer does as Fabric does.
"""

from lightning import Fabric
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler


class OwnBatches(BatchSampler):
    pass


fabric = Fabric(accelerator="cpu", devices=1, strategy="ddp")
fabric.launch()
loader = fabric.setup_dataloaders(DataLoader(range(8), batch_sampler=OwnBatches(SubsetRandomSampler([5, 7]), 2, False)))
batches = [sorted(batch.tolist()) for batch in loader]
assert batches == [[5, 7]], f"the sampler chose 5 and 7, and the loader gave {batches}"
