"""Preloaded, so that neither a cell nor the Ray workers that are forked from it have anything left to import."""

import contextlib
import importlib

for _name in ("adapter", "regression", "trainmatrix_kit.pytorch.accelerate_warm_up"):
    importlib.import_module(_name)

for _name in (
    "ray._private.runtime_env.agent.runtime_env_agent",
    "ray._private.workers.default_worker",
    "ray.dashboard.agent",
    "ray.data",
):
    # Releases differ in what they have.
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)
