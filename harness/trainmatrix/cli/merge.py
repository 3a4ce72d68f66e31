"""`trainmatrix merge`"""

from pathlib import Path
from typing import Annotated

import typer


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
    from trainmatrix import merge as merging
    from trainmatrix.cli.console import Terminal
    from trainmatrix.reports.terminal import print_summary, say

    record = merging.merge(paths, out, strict=strict)
    console = Terminal()
    print_summary(record, console)
    say(console, f"report: {out / 'report.html'}")
    raise typer.Exit(record.exit_code())
