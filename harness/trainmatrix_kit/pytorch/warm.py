"""For a suite's `preload`: brings on what torch otherwise imports late, on every rank of every cell."""

import contextlib
import importlib

from trainmatrix_kit import Job, pytorch

# Private modules come and go between releases, and one that is absent only leaves a rank more to do.
for _module in (
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp.sharded_grad_scaler",
    "torch.distributed.tensor",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(_module)

_job = Job(strategy="single", precision="fp32", devices=1, accelerator="cpu")
pytorch.optimizer_for(_job, pytorch.Transformer(_job).parameters())
