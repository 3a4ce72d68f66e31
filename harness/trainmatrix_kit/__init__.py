"""The code that runs inside a runtime: the worker, the pytest plugin, the workloads and the checks.

It needs only pytest and NumPy, and never imports the host side. Adapters are written with the names below.
`trainmatrix_kit.pytorch` adds the workload as a torch module.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainmatrix_kit import compat

if TYPE_CHECKING:
    from trainmatrix_kit.adapter import Adapter, Evidence, Holding, Layout, Reading, Trained
    from trainmatrix_kit.cell import Cell
    from trainmatrix_kit.job import Adam, AdamW, Batch, Event, Job, Sgd, Step
    from trainmatrix_kit.traits import Offer, Trait
    from trainmatrix_kit.workloads import Workload

__all__ = [
    "Adam",
    "AdamW",
    "Adapter",
    "Batch",
    "Cell",
    "Event",
    "Evidence",
    "Holding",
    "Job",
    "Layout",
    "Offer",
    "Reading",
    "Sgd",
    "Step",
    "Trained",
    "Trait",
    "Workload",
]

compat.install()


def __getattr__(name: str) -> Any:
    # Imported on first use, because NumPy reads its thread settings on import and the worker must set them first.
    if name in __all__:
        for module in ("cell", "workloads", "job", "adapter", "traits"):
            if name in (found := vars(import_module(f"{__name__}.{module}"))):
                return found[name]
    if f"{__name__}.{name}" in compat.MOVED:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
