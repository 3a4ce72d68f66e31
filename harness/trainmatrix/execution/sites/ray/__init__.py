"""A Ray cluster as a site.

On each node, a process of trainmatrix's own (`node`) runs the local executor, and the harness reaches it through a
Ray actor (`actors`). Ray decides where a cell runs, by granting it devices (`reservations`).
"""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from trainmatrix.base.errors import UsageError
from trainmatrix.config.scripts import suites_of
from trainmatrix.config.settings import Settings
from trainmatrix.execution.sites import Site


@contextmanager
def open_ray_site(settings: Settings) -> Iterator[Site]:
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--ray needs Ray, which is not installed here. Install the extra trainmatrix[ray].")
    from trainmatrix.execution.sites.ray.cluster import open_cluster
    from trainmatrix.execution.sites.ray.executor import open_cluster_executor

    suites = suites_of(settings)
    with open_cluster(settings.ray or "auto", settings.accelerator) as cluster:
        yield Site(
            plan=cluster.plan(settings, suites),
            hardware=cluster.describe(),
            open_executor=partial(open_cluster_executor, cluster),
        )
