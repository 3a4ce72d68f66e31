"""For a suite's `preload`: brings on what Accelerate otherwise imports late, on every rank of every cell."""

import contextlib
import importlib

for _name in ("accelerate_deepspeed", "deepspeed_warm_up", "warm"):
    importlib.import_module(f"trainmatrix_kit.pytorch.{_name}")

for _name in ("transformers.integrations.deepspeed",):
    # Releases differ in what they have.
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)
