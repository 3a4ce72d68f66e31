"""`trainmatrix run`"""

import shlex
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import typer

from trainmatrix.cli import options
from trainmatrix.errors import MachineryError, UsageError

if TYPE_CHECKING:
    from trainmatrix.execution.resume import Earlier
    from trainmatrix.plan import Plan
    from trainmatrix.settings import Settings


def run(
    patterns: options.Patterns = None,
    suites: options.Suites = None,
    keyword: options.Keyword = None,
    quick: options.Quick = None,
    shard: options.Shard = None,
    resume: options.Resume = False,
    failed: options.Failed = False,
    runtime: options.Runtime = None,
    accelerator: options.Accelerator = None,
    overrides: options.Overrides = None,
    env: options.Env = None,
    base_image: options.BaseImage = None,
    cuda: options.Cuda = None,
    ray: options.Ray = None,
    results: options.Results = None,
    jobs: options.Jobs = None,
    timeout: options.Timeout = None,
    retries: options.Retries = None,
    isolate: options.Isolate = None,
    seed: options.Seed = None,
    strict: options.Strict = None,
) -> None:
    """Build what is missing, run the cells, and write the reports."""
    flags = {name: value for name, value in locals().items() if name not in ("resume", "failed")}
    from trainmatrix.cli.console import Terminal
    from trainmatrix.cli.progress import show_progress
    from trainmatrix.cluster import open_site
    from trainmatrix.execution.local import open_local
    from trainmatrix.execution.run import execute
    from trainmatrix.reports.terminal import print_summary, say

    settings, earlier = _settings(flags, resume=resume, failed=failed)
    console = Terminal()
    with open_site(settings) as site:
        plan, resumed = site.plan, None
        if earlier and resume:
            plan, resumed = earlier.its_cells(plan), earlier.folder
        elif earlier:
            # What is left of a shard is no longer that shard of its plan.
            settings, plan = replace(settings, shard=None), _failed_cells(earlier, plan)
        say(console, f"accelerator: {site.hardware}")
        with show_progress(console, auto_runtime=settings.runtime == "auto") as progress:
            executor = site.open_executor or open_local
            record = execute(settings, plan, watchers=[progress], open_executor=executor, resume=resumed)
    print_summary(record, console)
    say(console, f"report: {settings.results / record.run / 'report.html'}")
    if record.interrupted:
        where = f" --results {shlex.quote(str(results))}" if results else ""
        say(console, f"The run was interrupted; `trainmatrix run --resume{where}` finishes it.")
    raise typer.Exit(record.exit_code())


def _settings(flags: dict[str, Any], *, resume: bool, failed: bool) -> "tuple[Settings, Earlier | None]":
    """The settings, and the run to go on from, if any."""
    from trainmatrix.execution.resume import latest_run
    from trainmatrix.settings import load_settings

    settings = load_settings(**flags)
    if not resume and not failed:
        return settings, None
    if resume and failed:
        raise UsageError("--resume finishes the latest run and --failed starts a new one. Give one of them.")
    earlier = latest_run(settings.results)
    settings = load_settings(earlier.settings(), **flags)
    earlier.require_secrets(list(settings.env), settings.overrides)
    return settings, earlier


def _failed_cells(earlier: "Earlier", plan: "Plan") -> "Plan":
    plan = earlier.failed_cells(plan)
    if not plan.cells:
        raise MachineryError(f"No cell ran: none of these went wrong in the latest run, {earlier.folder}.")
    return plan
