"""`trainmatrix report`"""

from pathlib import Path
from typing import Annotated

import typer

from trainmatrix.cli import options


def report(
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="A run's folder or results.json. Default: the latest run.")
    ] = None,
    results: options.Results = None,
    browse: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Only print the JSON Schema of results.json.")] = False,
) -> None:
    """Redraw a run's reports from its results.json, and print its summary."""
    import webbrowser

    from trainmatrix.cli.console import Terminal
    from trainmatrix.errors import UsageError
    from trainmatrix.execution.folders import LATEST
    from trainmatrix.reports import draw_reports, store
    from trainmatrix.reports.schema import render as render_schema
    from trainmatrix.reports.terminal import print_summary, say
    from trainmatrix.settings import load_settings

    if schema:
        print(render_schema(), end="")
        return
    if run is None:
        run = load_settings(results=results).results / LATEST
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
