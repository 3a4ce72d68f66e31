"""The command that looks for bad nodes."""

from dataclasses import replace
from typing import Annotated

import typer

from trainmatrix.base.errors import UsageError
from trainmatrix.cli.options import Flags, chooses_runtime
from trainmatrix.config.settings import load_settings


def scan(
    flags: Flags,
    on: Annotated[str, typer.Option("--on", metavar="NODE,NODE", help="Only these nodes.", show_default=False)] = "",
    all_links: Annotated[
        bool, typer.Option("--all-links", help="Test every pair of nodes, in about as many rounds as there are nodes.")
    ] = False,
    slow: Annotated[
        float | None,
        typer.Option(
            "--slow",
            metavar="FACTOR",
            help="Name a link or device that takes this many times as long as comparable ones. Default: 2.",
        ),
    ] = None,
) -> None:
    """Find the nodes, devices and links of a site that compute wrongly, hang or are slow. Exits 1 if any does."""
    from trainmatrix.analysis.suspects import SLOW
    from trainmatrix.cli.progress import Terminal, show_progress
    from trainmatrix.execution.sites import open_site
    from trainmatrix.reports.terminal import print_summary, say
    from trainmatrix.workflows.run import execute
    from trainmatrix.workflows.scan import Scanner, scan_settings

    if slow is not None and not 1 < slow < float("inf"):
        raise UsageError(f"--slow must be a factor above 1, such as 1.5, and not {slow:g}.")
    settings, console = scan_settings(load_settings(flags), flags["keyword"]), Terminal()
    only = [name.strip() for name in on.split(",") if name.strip()]
    with open_site(settings, lenient=True) as site:
        scanner = Scanner(site, settings, only, all_links=all_links, slow=slow or SLOW)
        say(console, f"accelerator: {site.hardware}")
        with show_progress(console, auto_runtime=chooses_runtime(settings)) as progress:
            plan = replace(site.plan, cells=())
            record = execute(settings, plan, watchers=[progress], open_executor=site.open_executor, rounds=scanner)
    print_summary(record, console)
    say(console, f"report: {settings.results / record.run / 'report.html'}")
    raise typer.Exit(record.exit_code())
