"""Preloaded: does once, in the worker, what every rank would otherwise do for DeepSpeed, PEFT and its first save."""

import contextlib

# Most strategies do not need DeepSpeed. If it is absent or broken, the cells that need it report the import error.
with contextlib.suppress(Exception):
    from trainmatrix_kit.frameworks import deepspeed_universal, deepspeed_warm_up  # noqa: F401

with contextlib.suppress(Exception):
    import peft  # noqa: F401

with contextlib.suppress(ImportError):
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    # The first call compiles a thousand patterns.
    get_checkpoint_conversion_mapping("llama")
