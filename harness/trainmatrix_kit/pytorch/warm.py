"""For a suite's `preload`: imports once, in the worker, what torch would otherwise import lazily on every rank."""

import os

from trainmatrix_kit import Job, pytorch
from trainmatrix_kit.imports import import_if_present

import_if_present(
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp.sharded_grad_scaler",
    "torch.distributed.tensor",
    "torch.utils.serialization",
)

# The compiler is imported and not run, since a backward pass starts threads. Its imports may initialise CUDA to ask a
# GPU for its properties, so a machine that has one leaves them to the ranks.
if not os.path.exists("/dev/nvidiactl"):
    # Otherwise older releases start a pool of processes on import.
    os.environ.setdefault("TORCH_WARM_POOL", "0")
    import_if_present(
        "sympy.tensor.tensor",
        "torch._dynamo.backends.debugging",
        "torch._dynamo.repro.after_dynamo",
        "torch._inductor.lowering",
        "torch._inductor.pattern_matcher",
        "torch.distributed.tensor.experimental",
        "torch.export._trace",
    )

_job = Job(strategy="single", precision="fp32", devices=1, accelerator="cpu")
pytorch.optimizer_for(_job, pytorch.Transformer(_job).parameters())
