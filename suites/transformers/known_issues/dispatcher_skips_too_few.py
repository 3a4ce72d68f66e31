"""With `dispatch_batches`, `skip_first_batches` skips one process's batches in place of steps (accelerate 1.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 dispatcher_skips_too_few.py

A step takes a batch for each process, so a run that resumes trains on some samples again.
"""

import torch
from accelerate import Accelerator, DataLoaderConfiguration

settings = DataLoaderConfiguration(dispatch_batches=True)
accelerator = Accelerator(cpu=not torch.cuda.is_available(), dataloader_config=settings)
loader = accelerator.prepare(torch.utils.data.DataLoader(range(8)))
whole = [batch.item() for batch in loader]
rest = [batch.item() for batch in accelerator.skip_first_batches(loader, 2)]
accelerator.end_training()
assert rest == whole[2:], f"after skipping two of {whole} come {rest}"
