"""summary.md: failures first, within the size of a GitHub step summary."""

import re
from collections.abc import Iterator

from trainmatrix.analysis.attribution import attribute
from trainmatrix.analysis.stacks import facts
from trainmatrix.analysis.upgrades import upgrades
from trainmatrix.base.text import first_line, first_lines, plural, some
from trainmatrix.reports import overview
from trainmatrix.results.outcomes import failures
from trainmatrix.results.record import CellResult, Record

# GitHub's limit is 1,048,576 bytes for all that a step writes; the rest is left to the step.
MAX_BYTES = 1_000_000
_MOST_REMARKS = 50


def render(record: Record) -> str:
    # Each part may fill the page up to its share, so that thousands of failures still leave room for the matrix.
    parts = [
        (_head(record), 0.2, "problems"),
        (_failures(record), 0.7, "failures"),
        (_matrix(record), 0.9, "suites"),
        (_remarks(record), 0.95, "remarks"),
        (_stack(record), 0.99, "facts about the stack"),
    ]
    blocks, size = [], 0
    for part, share, what in parts:
        for block in part:
            if size + (length := len(block.encode()) + 2) > MAX_BYTES * share:
                blocks.append(f"*More {what} are left out for size; results.json has them all.*")
                break
            blocks.append(block)
            size += length
    return "\n\n".join(blocks) + "\n"


def text(words: str, limit: int = 600) -> str:
    """One line in which nothing is markup, HTML or a mention of a GitHub user."""
    line = re.sub(r"[\\`*\[\]|~#!$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", first_line(words, limit))
    line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("@", "@&#8203;")
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", line)


def _code(lines: list[str]) -> str:
    content = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}text\n{content}\n{fence}"


def _head(record: Record) -> Iterator[str]:
    yield f"## {text(overview.verdict(record))}"
    yield f"{overview.tally(record)}. {overview.check_tally(record)}."
    yield text(" · ".join(overview.setting(record)))
    if record.scan:
        yield "### Scan\n\n" + "\n".join(f"- {text(line)}" for line in overview.scan_lines(record, _MOST_REMARKS))
    attribution = attribute(record)
    if attribution.causes:
        yield "### What went wrong" + (f": {text(attribution.overall)}" if attribution.overall else "")
        rest = [f"- and {plural(attribution.left_out, 'rarer cause')}"] if attribution.left_out else []
        yield "\n".join([f"- **{text(cause.where)}**: {text(cause.what)}" for cause in attribution.causes] + rest)
    for upgrade in upgrades(record):
        yield f"### {text(upgrade.title)}\n\n" + "\n".join(f"- {text(line)}" for line in upgrade.lines(_MOST_REMARKS))
    if record.problems:
        yield "### Problems"
        yield from (_code(first_lines(problem, 30)) for problem in record.problems)


def _failures(record: Record) -> Iterator[str]:
    found = [failure for cell in record.cells for failure in failures(cell)]
    if found:
        yield f"### {plural(len(found), 'failure')}"
    for failure in found:
        lines = first_lines(failure.message, 10) + ([f"again: {failure.again}"] if failure.again else [])
        yield f"**{text(failure.heading)}**" + (f"\n{_code(lines)}" if lines else "")


def _matrix(record: Record) -> Iterator[str]:
    if not record.cells:
        return
    yield "### Matrix"
    present = [outcome for outcome, count in overview.counts(record).items() if count]
    legend = [f"`{overview.MARKS[outcome]}` {outcome}" for outcome in present]
    if overview.shimmed(record):
        legend.append(f"`{overview.SHIM_MARK}` {overview.SHIM_LEGEND}")
    yield " · ".join(legend)
    for grid in overview.grids(record.cells):
        rows = [[text(grid.suite), *(f"{text(precision)} ×{devices}" for precision, devices in grid.columns)]]
        rows.append(["---", *[":-:"] * len(grid.columns)])
        for strategy, row in grid.rows.items():
            marks = (_mark(row[column]) if column in row else "" for column in grid.columns)
            rows.append([text(strategy), *marks])
        yield _table(rows)
    others = overview.off_grid(record.cells)
    for start in range(0, len(others), 500):
        cells = others[start : start + 500]
        rows = [[text(cell.id), text(cell.outcome + overview.shim_mark(cell)), str(len(cell.checks))] for cell in cells]
        yield _table([["suite", "outcome", "checks"], ["---", "---", "--:"], *rows])


def _mark(cell: CellResult) -> str:
    return overview.MARKS[cell.outcome] + text(overview.shim_mark(cell))


def _remarks(record: Record) -> Iterator[str]:
    for kind, remarks in overview.remarks(record).items():
        lines = [
            f"- {text(remark)}" + (f" ({text(some(cells))})" if cells else "") for remark, cells in remarks.items()
        ]
        if len(lines) > _MOST_REMARKS:
            lines[_MOST_REMARKS:] = [f"- and {len(lines) - _MOST_REMARKS:,} more"]
        yield f"### {kind}\n\n" + "\n".join(lines)


def _stack(record: Record) -> Iterator[str]:
    rows = [[text(part), text(name), text(value)] for (part, name), value in facts(record).items()]
    for name, suite in record.stack.suites.items():
        if imported := ", ".join(f"{package} {suite.packages.get(package, '')}" for package in suite.imported):
            rows.append([text(name), "imported", text(imported, 4000)])
    if record.stack.machines or record.stack.suites:
        table = _table([["where", "what", "version"], ["---"] * 3, *rows])
        yield f"<details><summary>Stack</summary>\n\n{table}\n\n</details>"


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
