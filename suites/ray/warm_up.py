"""Preloaded, so that neither a cell nor the Ray workers that are forked from it have anything left to import."""

import adapter  # noqa: F401
import ray.dashboard.utils
import regression  # noqa: F401

from trainmatrix_kit.imports import import_if_present
from trainmatrix_kit.pytorch import accelerate_warm_up  # noqa: F401

import_if_present(
    "aiohttp.web",
    "ray._private.runtime_env.agent.runtime_env_agent",
    "ray._private.workers.default_worker",
    "ray.dashboard.agent",
    "ray.data",
)

# A node's agent imports every one of its modules, for metrics, logs and jobs, before it lets the node start. None is
# wanted here, and on a busy machine they take longer than the 15 s for which the node waits.
ray.dashboard.utils.get_all_modules = lambda kind: []
