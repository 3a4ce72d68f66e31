"""Preload this: it does once, in the worker, what DeepSpeed would do on every rank when it makes its first engine."""

import contextlib
import importlib

importlib.import_module("trainmatrix_kit.pytorch.deepspeed_engine")

_LATE_IMPORTS = (
    # ZeRO imports this to tell whether it knows the optimizer, and with it all of torch's compiler and a CPU probe.
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.determinism",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.stage3",
    "deepspeed.utils.pin_memory",
    "torch._dynamo",
)

for _name in _LATE_IMPORTS:
    # Releases differ in what they have.
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)
