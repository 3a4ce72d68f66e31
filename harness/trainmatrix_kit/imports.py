"""For a suite's `preload`, which brings on the imports that a framework would make late, on every rank."""

import contextlib
import importlib


def import_if_present(*modules: str) -> None:
    """Modules come and go between releases, and one that is absent only leaves a rank more to do."""
    for module in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
