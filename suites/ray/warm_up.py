"""Preloaded, so that neither a cell nor the Ray workers that are forked from it have anything left to import."""

import contextlib
import importlib

import ray.dashboard.utils

for _name in ("adapter", "regression", "trainmatrix_kit.pytorch.accelerate_warm_up"):
    importlib.import_module(_name)

for _name in (
    "aiohttp.web",
    "ray._private.runtime_env.agent.runtime_env_agent",
    "ray._private.workers.default_worker",
    "ray.dashboard.agent",
    "ray.data",
):
    # Releases differ in what they have.
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)

# A node's agent imports every one of its modules, for metrics, logs and jobs, before it lets the node start. None is
# wanted here, and on a busy machine they take longer than the 15 s for which the node waits.
ray.dashboard.utils.get_all_modules = lambda kind: []
