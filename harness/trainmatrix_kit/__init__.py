"""The side inside the runtime: the worker, the pytest plugin, the workload, its reference and the checks.

It needs only pytest and NumPy, and never imports the host side. The names below are what an adapter is written
with; `trainmatrix_kit.pytorch` adds the workload as a torch module.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainmatrix_kit.adapter import Adapter, Evidence, Holding, Layout, Reading, Trained
    from trainmatrix_kit.cell import Cell
    from trainmatrix_kit.job import AdamW, Batch, Job, Sgd, Step

__all__ = [
    "AdamW",
    "Adapter",
    "Batch",
    "Cell",
    "Evidence",
    "Holding",
    "Job",
    "Layout",
    "Reading",
    "Sgd",
    "Step",
    "Trained",
]


def __getattr__(name: str) -> Any:
    # Late, because NumPy reads its thread settings on import, and the worker has yet to make them.
    if name in __all__:
        for module in ("cell", "job", "adapter"):
            if name in (found := vars(import_module(f"{__name__}.{module}"))):
                return found[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
