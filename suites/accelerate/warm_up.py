"""Preloaded, so that the ranks have nothing left to import."""

import contextlib
import importlib

import adapter  # noqa: F401

from trainmatrix_kit.frameworks import accelerate_warm_up  # noqa: F401

# A package that does not import only declines its trait.
for _module in ("peft", "torchdata.stateful_dataloader"):
    with contextlib.suppress(Exception):
        importlib.import_module(_module)
