"""Preloaded: does once, in the worker, what every rank would otherwise do."""

import contextlib
import importlib

import adapter  # noqa: F401

_LATE_IMPORTS = (
    "trainmatrix_kit.pytorch.warm",
    "trainmatrix_kit.pytorch.deepspeed_warm_up",
    "fsdp_probe",
    "one_large_batch",
    "shims",
    "trainmatrix_kit.pytorch.deepspeed_universal",
)

for _name in _LATE_IMPORTS:
    # Releases differ in what they have, and a cell that needs a module will say so when it imports it.
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)
