"""`trainmatrix run`"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from trainmatrix.cli import options
from trainmatrix.errors import MachineryError, UsageError

if TYPE_CHECKING:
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
    from trainmatrix.cli.progress import Terminal, show_progress
    from trainmatrix.execution.run import execute
    from trainmatrix.reports.terminal import print_summary, say

    settings, plan, resumed = _choose(flags, resume=resume, failed=failed)
    console = Terminal()
    say(console, f"accelerator: {plan.hardware.describe()}")
    with show_progress(console, auto_runtime=settings.runtime == "auto") as progress:
        record = execute(settings, plan, watchers=[progress], resume=resumed)
    print_summary(record, console)
    say(console, f"report: {settings.results / record.run / 'report.html'}")
    if record.interrupted:
        say(console, "The run was interrupted; `trainmatrix run --resume` finishes it.")
    raise typer.Exit(record.exit_code())


def _choose(flags: dict[str, Any], *, resume: bool, failed: bool) -> "tuple[Settings, Plan, Path | None]":
    """The settings, the plan, and the folder of the run to finish, if any."""
    from trainmatrix.execution.resume import latest_run
    from trainmatrix.plan import plan_here
    from trainmatrix.settings import load_settings

    settings = load_settings(**flags)
    if not resume and not failed:
        return settings, plan_here(settings), None
    if resume and failed:
        raise UsageError("--resume finishes the latest run and --failed starts a new one. Give one of them.")
    earlier = latest_run(settings.results)
    settings = load_settings(earlier.settings(), **flags)
    earlier.require_secrets(list(settings.env), settings.overrides)
    if resume:
        return settings, earlier.its_cells(plan_here(settings)), earlier.folder
    plan = earlier.failed_cells(plan_here(settings))
    if not plan.cells:
        raise MachineryError(f"No cell ran: none of these went wrong in the latest run, {earlier.folder}.")
    # What is left of a shard is no longer that shard of its plan.
    return replace(settings, shard=None), plan, None
