"""The commands that read stored runs."""

from pathlib import Path
from typing import Annotated

import typer

from trainmatrix.base.errors import UsageError
from trainmatrix.cli.options import Flags
from trainmatrix.config.settings import load_settings


def report(
    flags: Flags,
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="A run's folder or results.json. Default: the latest run.")
    ] = None,
    browse: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Only print the JSON Schema of results.json.")] = False,
) -> None:
    """Redraw a run's reports from its results.json, and print its summary."""
    import webbrowser

    from trainmatrix.cli.progress import Terminal
    from trainmatrix.reports import draw_reports
    from trainmatrix.reports.terminal import print_summary, say
    from trainmatrix.results import store
    from trainmatrix.results.record import json_schema

    if schema:
        print(json_schema(), end="")
        return
    if run is None:
        run = load_settings(flags).results / store.LATEST
        if not run.exists():
            raise UsageError(f"There is no run in {run.parent} yet. Make one with `trainmatrix run`, or name a folder.")
    path = store.record_path(run)
    record = store.read_record(path)
    draw_reports(record, path.parent)
    console, page = Terminal(), path.parent / "report.html"
    print_summary(record, console)
    say(console, f"report: {page}")
    if browse and not webbrowser.open(page.resolve().as_uri()):
        say(console, "No browser could be started.")


def merge(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="Run folders, results.json or JUnit files, or folders of them.", readable=False
        ),
    ],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="Where to write the merged reports.")],
    strict: Annotated[bool, typer.Option("--strict", help="A cell that is skipped or flaky fails the merge.")] = False,
) -> None:
    """Make one report from run folders, shards, or anybody's JUnit files."""
    from trainmatrix.analysis import merge as merging
    from trainmatrix.cli.progress import Terminal
    from trainmatrix.reports import write_reports
    from trainmatrix.reports.terminal import print_summary, say

    record = merging.merge(paths, out, strict=strict)
    write_reports(record, out)
    console = Terminal()
    print_summary(record, console)
    say(console, f"report: {out / 'report.html'}")
    raise typer.Exit(record.exit_code())


def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="The earlier run's folder, or its results.json.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="The later run's.")],
    every: Annotated[bool, typer.Option("--all", help="List every change, not only 50 of each kind.")] = False,
    max_slowdown: Annotated[
        float | None,
        typer.Option("--max-slowdown", metavar="PERCENT", help="Being this much slower is a regression too."),
    ] = None,
) -> None:
    """Show what changed between two runs and in their stacks. Exits 1 on a regression, 3 if inconclusive."""
    from trainmatrix.analysis import compare as comparing
    from trainmatrix.cli.progress import Terminal
    from trainmatrix.reports.changes import print_changes
    from trainmatrix.results.store import read_record

    if max_slowdown is not None and not 0 < max_slowdown < float("inf"):
        raise UsageError(f"--max-slowdown must be a percentage above 0, not {max_slowdown:g}.")
    old, new = read_record(before), read_record(after)
    changes = comparing.compare(old, new) + comparing.of_speed(old, new, max_slowdown)
    print_changes(old, new, changes, Terminal(), every=every)
    if any(change.regression for change in changes):
        raise typer.Exit(1)
    raise typer.Exit(3 if comparing.doubts(old, new, changes) else 0)
