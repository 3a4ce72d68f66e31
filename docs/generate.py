"""Writes the generated pages: `nox -s docs -- [RUN...]`.

Each run that is given adds what passed in it to support.json, and takes out what went wrong.
The support table is drawn from that file.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import typer

from trainmatrix.cli.app import app
from trainmatrix.hardware import detect
from trainmatrix.plan import PlannedCell, make_plan
from trainmatrix.record import Outcome, Record
from trainmatrix.rules import Rule
from trainmatrix.settings import Settings
from trainmatrix.suites import Suite, find_suites

DOCS = Path(__file__).parent
SUPPORT = DOCS / "support.json"
HEADER = "<!-- Written by `nox -s docs`. Edit its sources, not this file. -->"
_PLACES = {"cpu": "CPU", "cuda": "GPU", "mps": "MPS"}


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|").replace("*", "\\*") for cell in cells) + " |"


def commands_page() -> Iterator[str]:
    yield from (HEADER, "# Commands", "")
    yield "Settings, patterns and exit codes are explained in [Running the matrix](running.md)."
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        visible = [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]
        yield from ("", f"## {name}", "", (command.help or "").strip())
        if visible:
            yield from ("", _row("argument", "meaning"), _row("---", "---"))
        for parameter in visible:
            if parameter.param_type_name == "argument":
                usage = parameter.metavar or parameter.name.upper()
            else:
                value = "" if parameter.is_flag else parameter.metavar or parameter.name.upper()
                usage = f"{', '.join(parameter.opts)} {value}".strip()
            yield _row(f"`{usage}`", parameter.help or "")


def support_page() -> Iterator[str]:
    seen = json.loads(SUPPORT.read_text())
    suites = find_suites()
    plan = make_plan(Settings(), suites, detect("cpu"))
    yield from (HEADER, "# What has run where", "")
    yield "`CPU 1 2 4` means that the cells with those device counts have passed on CPU ranks, and `GPU` the same on"
    yield "CUDA. A count in brackets has run and ended as a known issue. `written` means that the code is there and"
    yield "passes nowhere yet. The table is drawn from real runs: `nox -s docs -- results/latest` adds one."
    for suite in suites:
        cells = [planned for planned in plan.cells if planned.cell.suite == suite.name]
        yield from ("", f"## {suite.name}", "", _row("strategy", *suite.precisions))
        yield _row(*["---"] * (1 + len(suite.precisions)))
        for strategy in suite.strategies:
            groups = (
                [one for one in cells if one.cell.parts[1:3] == at] for at in product([strategy], suite.precisions)
            )
            yield _row(f"`{strategy}`", *(_status(group, seen["cells"]) for group in groups))
        yield from _remarks(suite, seen["shims"].get(suite.name, []))


def _status(cells: Sequence[PlannedCell], seen: dict[str, dict[str, str]]) -> str:
    if all(planned.outcome == "unsupported" for planned in cells):
        return "unsupported"
    places = []
    for accelerator, place in _PLACES.items():
        outcomes = {one.cell.devices: seen.get(accelerator, {}).get(one.id) for one in cells}
        if counts := [str(n) if outcome == Outcome.PASSED else f"({n})" for n, outcome in outcomes.items() if outcome]:
            places.append(" ".join([place, *counts]))
    return ", ".join(places) or "written"


def _remarks(suite: Suite, shims: Sequence[str]) -> Iterator[str]:
    def where(rule: Rule) -> str:
        cells = ", ".join(f"`{pattern.text}`" for pattern in rule.cells) or "every cell"
        return f"{', '.join(f'`{check}`' for check in rule.checks)} in {cells}" if rule.checks else cells

    def issue(rule: Rule) -> str:
        versions = ", ".join(f"`{version}`" for version in rule.versions) or "all versions"
        reproducer = f" [Reproducer](../suites/{suite.name}/{rule.reproducer})." if rule.reproducer else ""
        return f"{where(rule)}, with {versions}: {str(rule.known_issue).rstrip('.')}.{reproducer}"

    on_cpu = [rule for rule in suite.rules if not rule.accelerators or "cpu" in rule.accelerators]
    sections = {
        "Known issues": [issue(rule) for rule in suite.rules if rule.known_issue],
        "Needs a GPU": [f"{where(rule)}: {rule.reason}" for rule in on_cpu if rule.needs and not rule.capability],
        "Left out": [f"{where(rule)}: {rule.leave_out}" for rule in suite.rules if rule.leave_out],
        "Shims on CPU": list(shims),
    }
    for title, items in sections.items():
        if items:
            yield from ("", f"{title}:", "", *(f"- {item}" for item in items))


def add_runs(runs: Sequence[Path]) -> None:
    seen = json.loads(SUPPORT.read_text())
    for run in runs:
        record = Record.model_validate_json((run / "results.json").read_bytes())
        for cell in record.cells:
            if cell.outcome in (Outcome.FAILED, Outcome.CRASHED, Outcome.TIMED_OUT):
                seen["cells"].get(record.accelerator, {}).pop(cell.id, None)
            elif cell.outcome in (Outcome.PASSED, Outcome.KNOWN_ISSUE):
                seen["cells"].setdefault(record.accelerator, {})[cell.id] = cell.outcome
                suite = cell.id.partition("/")[0]
                seen["shims"][suite] = sorted({*seen["shims"].get(suite, []), *cell.shims})
    SUPPORT.write_text(json.dumps(seen, indent=1, sort_keys=True) + "\n")


def pages() -> dict[Path, str]:
    lines = {"commands.md": commands_page(), "support.md": support_page()}
    return {DOCS / name: "\n".join(page) + "\n" for name, page in lines.items()}


if __name__ == "__main__":
    add_runs([Path(argument) for argument in sys.argv[1:]])
    for path, text in pages().items():
        path.write_text(text)
