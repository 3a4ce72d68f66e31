"""Where a run's cells go: this machine, the nodes of a Ray cluster, or those of a Slurm allocation."""

import pkgutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from trainmatrix.base.errors import UsageError
from trainmatrix.config.settings import Settings
from trainmatrix.execution.executor import OpenExecutor
from trainmatrix.planning.hardware import Hardware
from trainmatrix.planning.plan import Plan

# Each opens a Site from Settings. They are named as text, so that a run imports only the one that it uses.
SITES = {
    "local": "trainmatrix.execution.sites.local:open_local_site",
    "ray": "trainmatrix.execution.sites.ray:open_ray_site",
    "slurm": "trainmatrix.execution.sites.slurm:open_slurm_site",
}


@dataclass(frozen=True, kw_only=True)
class Site:
    """The plan for a site's hardware, and the way to run it there."""

    plan: Plan
    hardware: str
    open_executor: OpenExecutor
    # By name: what each node offers, and why one cannot be used. Nodes that are lost during a run are added to `lost`.
    nodes: Mapping[str, Hardware]
    lost: Mapping[str, str] = field(default_factory=dict)


def open_site(settings: Settings, *, lenient: bool = False) -> AbstractContextManager[Site]:
    """If `lenient`, a broken node of a cluster is among the site's `lost` ones, and no error."""
    if settings.ray and settings.slurm:
        raise UsageError("--slurm and --ray are two sites, and a run has one. Give one of them.")
    if settings.accelerator == "mps" and settings.site != "local":
        raise UsageError(f"--{settings.site} places cells by GPUs or CPUs, so it cannot go with --accelerator mps.")
    return pkgutil.resolve_name(SITES[settings.site])(settings, lenient=lenient)
