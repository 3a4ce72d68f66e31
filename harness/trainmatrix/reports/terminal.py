"""The summary that ends a run in the terminal. What matters most comes last, so that it stays on the screen."""

from itertools import groupby

from rich.console import Console
from rich.text import Text

from trainmatrix.analysis.attribution import attribute
from trainmatrix.analysis.upgrades import upgrades
from trainmatrix.base.text import clip, first_line, first_lines, plural, printable, some
from trainmatrix.reports import github, overview
from trainmatrix.reports.overview import Grid, grids, off_grid, shim_mark
from trainmatrix.results.outcomes import failures
from trainmatrix.results.record import Outcome, Record

_MOST_FAILURES = 200
_MOST_REMARKS = 12
_MOST_OTHERS = 40
STYLES = {
    Outcome.PASSED: "green",
    Outcome.FAILED: "bold red",
    Outcome.CRASHED: "bold red",
    Outcome.TIMED_OUT: "bold red",
    Outcome.FLAKY: "yellow",
    Outcome.KNOWN_ISSUE: "yellow",
    Outcome.SKIPPED: "cyan",
    Outcome.UNSUPPORTED: "dim",
    Outcome.NOT_RUN: "magenta",
}
_ASCII = {Outcome.PASSED: ".", Outcome.FAILED: "F", Outcome.UNSUPPORTED: "-"}


def say(console: Console, text: str = "", style: str = "") -> None:
    """Print text that may have come from a test: never as markup, as terminal codes or as a workflow command."""
    text = _encodable(printable(text), console)
    console.print(Text(github.defuse(text) if github.in_actions() else text, style), soft_wrap=True)


def _encodable(text: str, console: Console) -> str:
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)


def print_summary(record: Record, console: Console) -> None:
    """Under GitHub Actions it ends with the run's annotations."""
    _print_matrix(record, console)
    print_failures(record, console)
    _print_remarks(record, console)
    _print_upgrades(record, console)
    _print_attribution(record, console)
    if record.scan:
        say(console, "\nScan", "bold")
    for line in overview.scan_lines(record, _MOST_OTHERS):
        say(console, f"  {line}")
    if record.problems:
        say(console)
    for problem in record.problems:
        say(console, "PROBLEM " + clip(problem.strip(), 4000).replace("\n", "\n  "), "magenta")
    say(console)
    say(console, overview.tally(record))
    say(console, overview.check_tally(record))
    say(console, f"{overview.verdict(record)} ({', '.join(overview.setting(record))})", _verdict_style(record))
    if github.in_actions():
        for line in github.annotations(record):
            # This bypasses rich, whose colour codes would keep the runner from seeing the command.
            console.file.write(_encodable(line, console) + "\n")
        console.file.flush()


def _verdict_style(record: Record) -> str:
    return {0: "bold green", 1: "bold red"}.get(record.exit_code(), "bold magenta")


def _print_matrix(record: Record, console: Console) -> None:
    plain = not console.is_terminal or not console.encoding.startswith("utf")
    marks = overview.MARKS | _ASCII if plain else overview.MARKS
    found = grids(record.cells)
    width = max((len(name) for grid in found for name in (grid.suite, *(f"  {row}" for row in grid.rows))), default=0)
    for grid in found:
        say(console)
        _print_grid(grid, width, marks, console)
    if found:
        present = [outcome for outcome, count in overview.counts(record).items() if count]
        legend = [f"{marks[outcome]} {outcome}" for outcome in present]
        if overview.shimmed(record):
            legend.append(f"{overview.SHIM_MARK} {overview.SHIM_LEGEND}")
        say(console, "\n" + "  ".join(legend), "dim")
    if others := off_grid(record.cells):
        say(console)
        for cell in others[:_MOST_OTHERS]:
            about = plural(len(cell.checks), "check") + (f", {overview.SHIM_LEGEND}" if shim_mark(cell) else "")
            say(console, f"{cell.outcome:<11} {cell.id} ({about})", STYLES[cell.outcome])
        if len(others) > _MOST_OTHERS:
            say(console, f"... and {len(others) - _MOST_OTHERS:,} more")


def _print_grid(grid: Grid, width: int, marks: dict[Outcome, str], console: Console) -> None:
    top, second = grid.suite.ljust(width), "  devices".ljust(width)
    starts: dict[tuple[str, int], int] = {}
    column_width = 2 if any(shim_mark(cell) for row in grid.rows.values() for cell in row.values()) else 1
    for precision, columns in groupby(grid.columns, key=lambda column: column[0]):
        start = max(len(top), len(second)) + 3
        top, second = top.ljust(start) + precision, second.ljust(start - 1)
        for column in columns:
            starts[column] = len(second) + 1
            second += f" {column[1]:<{column_width}}"
    say(console, top, "bold")
    say(console, second.rstrip(), "dim")
    for strategy, row in grid.rows.items():
        # An escape in place of one character would push the row's marks out of their columns.
        name = first_line(strategy).encode(console.encoding, "replace").decode(console.encoding)
        line = Text(github.defuse(f"  {name}"))
        for column in grid.columns:
            if cell := row.get(column):
                line.append(" " * (starts[column] - len(line)))
                line.append(marks[cell.outcome] + shim_mark(cell), STYLES[cell.outcome])
        console.print(line, soft_wrap=True)


def print_failures(record: Record, console: Console) -> None:
    found = [failure for cell in record.cells for failure in failures(cell)]
    for failure in found[:_MOST_FAILURES]:
        say(console, "\n" + failure.heading, "bold red")
        lines = first_lines(failure.message, 10)
        if failure.check is None and failure.cell.stacks:
            lines.append("each rank's stack is in report.html")
        if failure.again:
            lines.append(f"again: {failure.again}")
        if lines:
            say(console, "\n".join(f"  {line}" for line in lines))
    if len(found) > _MOST_FAILURES:
        say(console, f"\n... and {plural(len(found) - _MOST_FAILURES, 'more failure')}: see report.html")


def _print_remarks(record: Record, console: Console) -> None:
    for kind, remarks in overview.remarks(record).items():
        say(console, f"\n{kind}", "bold")
        for remark, cells in list(remarks.items())[:_MOST_REMARKS]:
            say(console, f"  {some(cells, 2)}: {remark}" if cells else f"  {remark}")
        if len(remarks) > _MOST_REMARKS:
            say(console, f"  ... and {len(remarks) - _MOST_REMARKS:,} more, all in report.html")


def _print_upgrades(record: Record, console: Console) -> None:
    for upgrade in upgrades(record):
        say(console, f"\n{upgrade.title}", "bold")
        for line in upgrade.lines(_MOST_REMARKS):
            say(console, f"  {line}")


def _print_attribution(record: Record, console: Console) -> None:
    attribution = attribute(record)
    if not attribution.causes:
        return
    say(console, "\nWhat went wrong" + (f": {attribution.overall}" if attribution.overall else ""), "bold")
    for cause in attribution.causes:
        say(console, f"  {cause.where}: {cause.what}")
    if attribution.left_out:
        say(console, f"  ... and {plural(attribution.left_out, 'rarer cause')}")
