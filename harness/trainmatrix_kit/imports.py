"""Importing a framework, and what it would import late, at the least cost."""

import contextlib
import gc
import importlib
from collections.abc import Iterator


@contextlib.contextmanager
def for_good() -> Iterator[None]:
    """What is made inside is never scanned for garbage, which otherwise takes a third of a framework's import.

    A process that is forked afterwards does not copy those pages either.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_if_present(*modules: str) -> None:
    """Modules come and go between releases, and one that is absent only leaves a rank more to do."""
    for module in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
