"""Where a run's cells go: to this machine, or with `--ray` to the nodes of a Ray cluster.

On each node, a process of trainmatrix's own (`node`) runs the local executor, and the harness reaches it through a
Ray actor (`actors`). Ray decides where a cell runs, by granting it a seat (`seats`).
"""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from trainmatrix.errors import UsageError
from trainmatrix.plan import Plan, plan_here
from trainmatrix.settings import Settings

if TYPE_CHECKING:
    from trainmatrix.execution.executor import OpenExecutor


@dataclass(frozen=True, kw_only=True)
class Site:
    plan: Plan
    hardware: str
    # None where the cells run on this machine.
    open_executor: "OpenExecutor | None" = None


@contextmanager
def open_site(settings: Settings) -> Iterator[Site]:
    """The plan for the place that the settings name, and the way to run it there."""
    if not settings.ray:
        plan = plan_here(settings)
        yield Site(plan=plan, hardware=plan.hardware.describe())
        return
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--ray needs Ray, which is not installed here. Install the extra trainmatrix[ray].")
    from trainmatrix.cluster.executor import open_cluster_executor
    from trainmatrix.cluster.survey import open_cluster
    from trainmatrix.suites import find_suites

    suites = find_suites(settings.suites)
    with open_cluster(settings.ray, settings.accelerator) as cluster:
        yield Site(
            plan=cluster.plan(settings, suites),
            hardware=cluster.describe(),
            open_executor=partial(open_cluster_executor, cluster),
        )
