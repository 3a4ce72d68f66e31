"""Preloaded: does once, in the worker, what every rank would otherwise do for launchers, DeepSpeed, PEFT and a save."""

import contextlib

from trainmatrix_kit.imports import import_if_present

import_if_present("accelerate.commands.launch", "torch.distributed.run")

# Most strategies do not need DeepSpeed. If it is absent or broken, the cells that need it report the import error.
with contextlib.suppress(Exception):
    from trainmatrix_kit.frameworks import deepspeed_universal, deepspeed_warm_up  # noqa: F401

with contextlib.suppress(Exception):
    import peft  # noqa: F401

with contextlib.suppress(ImportError):
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    # The first call compiles a thousand patterns.
    get_checkpoint_conversion_mapping("llama")
