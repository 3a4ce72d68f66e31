"""The terminal's account of what changed between two runs."""

from collections.abc import Sequence

from rich.console import Console

from trainmatrix.analysis.compare import Change, Kind, doubts
from trainmatrix.analysis.descriptions import Describer
from trainmatrix.analysis.stacks import Difference, differences
from trainmatrix.base.text import first_line, plural, some
from trainmatrix.reports import overview
from trainmatrix.reports.terminal import say
from trainmatrix.results.record import Record

_MOST_CHANGES = 50


def print_changes(before: Record, after: Record, changes: Sequence[Change], console: Console, *, every: bool) -> None:
    say(console, f"before: {overview.tally(before)}")
    say(console, f"after:  {overview.tally(after)}")
    for kind in Kind:
        if found := [change for change in changes if change.kind == kind]:
            _print_kind(kind, found, after, console, None if every else _MOST_CHANGES)
    moved = differences(before, after)
    print_differences(moved, console)
    if not moved:
        say(console, "\nThe records show no difference between the stacks.")
    for problem in after.problems:
        say(console, f"\nPROBLEM in the later run: {first_line(problem)}", "magenta")
    say(console, f"\nEarlier run: {overview.verdict(before)}")
    say(console, f"Later run:   {overview.verdict(after)}")
    if regressed := list(dict.fromkeys(change.cell for change in changes if change.regression)):
        packages = list(dict.fromkeys(difference.what for difference in moved if difference.package))
        suspects = f"; {some(packages, 5)} changed" if packages else ""
        say(console, f"\nRegression in {plural(len(regressed), 'cell')}{suspects}", "bold red")
    elif reasons := doubts(before, after, changes):
        say(console, f"\nInconclusive: the later run {some(reasons, len(reasons))}", "bold magenta")
    elif after.exit_code():
        say(console, "\nNo regression, but the later run does not pass", "bold yellow")
    else:
        say(console, "\nNo regression", "bold green")


def _print_kind(kind: Kind, changes: Sequence[Change], after: Record, console: Console, most: int | None) -> None:
    cells = list(dict.fromkeys(change.cell for change in changes if change.cell))
    description = Describer(after).describe(cells) if kind == Kind.NEWLY_FAILING else None
    title = f"{description} ({plural(len(cells), 'cell')})" if description else plural(len(cells), "cell")
    say(
        console,
        f"\n{kind}: {title}" if cells else f"\n{kind}",
        "bold red" if any(change.regression for change in changes) else "bold",
    )
    shown = sorted(changes, key=lambda change: not change.regression)[:most]
    repeatable = set()
    for change in shown:
        say(console, f"  {change}")
        if change.again and change.cell not in repeatable:
            repeatable.add(change.cell)
            say(console, f"    again: {change.again}")
    if len(shown) < len(changes):
        say(console, f"  ... and {len(changes) - len(shown):,} more; --all lists them")


def print_differences(moved: Sequence[Difference], console: Console) -> None:
    if moved:
        say(console, "\nStack", "bold")
    for difference in moved:
        suites = [part for part in difference.where if part != "run"]
        where = f" ({some(suites, 7)})" if suites else ""
        say(console, f"  {difference.what}: {difference.before or 'absent'} -> {difference.after or 'absent'}{where}")
