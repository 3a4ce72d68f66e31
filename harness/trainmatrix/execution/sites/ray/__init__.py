"""A Ray cluster as a site.

The harness reaches each node's process through a Ray actor (`actors`). Ray decides where a cell runs, by granting it
devices (`manager`).
"""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

from trainmatrix.base.errors import UsageError
from trainmatrix.config.scripts import suites_of
from trainmatrix.config.settings import Settings
from trainmatrix.execution.sites import Site
from trainmatrix.execution.sites.nodes.executor import site_of


@contextmanager
def open_ray_site(settings: Settings, *, lenient: bool) -> Iterator[Site]:
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--ray needs Ray, which is not installed here. Install the extra trainmatrix[ray].")
    from trainmatrix.execution.sites.ray.cluster import open_cluster

    suites = suites_of(settings)
    with open_cluster(settings.ray or "auto", settings.accelerator, lenient=lenient) as cluster:
        yield site_of(cluster, settings, suites)
