"""Writes the generated pages: `nox -s docs -- [RUN...]`.

Each run that is given adds what passed in it to support.json, and takes out what went wrong. Cells that it did not
run stay as they are. The support table is drawn from that file.
"""

import json
import posixpath
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import typer

from replay.table import Bug, read_bugs
from trainmatrix.analysis.stacks import frameworks
from trainmatrix.base.text import plural
from trainmatrix.cli.app import app
from trainmatrix.config.rules import Rule
from trainmatrix.config.settings import Settings
from trainmatrix.config.suites import Suite, find_suites
from trainmatrix.planning.hardware import detect
from trainmatrix.planning.plan import PlannedCell, make_plan
from trainmatrix.results.record import WENT_WRONG, Outcome, Record
from trainmatrix_kit.wire.names import CellName

DOCS = Path(__file__).parent
SUPPORT = DOCS / "support.json"
HEADER = "<!-- Written by `nox -s docs`. Edit its sources, not this file. -->"
_PLACES = {"cpu": "CPU", "cuda": "GPU", "mps": "MPS"}
_ON_A_SHIM = "†"
_NOT_ON_A_GPU = (
    "anything between two GPUs or nodes: NCCL's transfers, InfiniBand, FSDP, tensor parallelism and pipelines",
    "the suites of Ray and Paddle, and so Paddle's bf16 and fp16",
    "the locked torch, and any container",
    "DeepSpeed's compiled optimizers",
    "the Trainer's fp32 cells as they are now. Without their reset of tf32, which Accelerate turns on for a compiled "
    "model, they fail on a GPU. The reset, and that known issue's rule and reproducer, are untried there",
    "a whole run of `lightning/ddp/fp16/1`, `lightning/trainer-ddp/fp16/1` or `transformers/single/fp16/1` as they are",
    "a whole `trainmatrix selftest` of any suite but Lightning and collectives",
    "the checks under *Needs a GPU* that take several devices, and the known issues *on CUDA* of such cells, whose "
    "causes were reproduced on CPU",
)
_REPLAYING = """\
Each of these public bugs made training go wrong with no error. One command runs its check on CPU ranks, on a release
that has the bug and on one that does not. Releases between the two are not run.

```sh
nox -s replay                      # every row
nox -s replay -- deepspeed 4071    # rows with one of these words in the name, description, cell or check
```

A row's name is its package and the number in its link, as in `accelerate#4071`. Each release is one
`trainmatrix run CELL -k CHECK --runtime venv --with PACKAGE==RELEASE`. Two run at once (`--jobs`), and their reports
are kept under `results/replay`. Each stack is built once; another release of torch takes about 5 GB.

The command exits 1 unless all of this holds:

- On the bad release, the check fails with a message that matches the row's. An exception does not count. A failure that
  the suite excuses as a known issue does.
- On the good release, the check passes. Another part of it may have a known issue.
- A bug with no fix fails in the same way on the locked versions, and the suite reports it as a known issue there."""
_SAMPLING = """\
A bug that a check was written for says little about the next one. So a language model drew a blind sample, without
looking at the checks: for each framework, the first silent bugs in its history or in a search of its tracker that can
show on CPU in a release of 2023 or later. A bug counts as caught at first try only if the suites of commit 97b47d1,
which are older than the sample, tell its two releases apart."""
_BUG_KEYS = {
    "`description`, `link`": "What goes wrong, and the report or the fix.",
    "`package`, `fails`, `passes`": "The bad and the good release, in quotes. A bug with no fix has no `passes`.",
    "`pins`": "Further requirements for both releases. `fails_pins` and `passes_pins` add to them for one.",
    "`env`": "Variables for the cell, as for `--env`.",
    "`cell`, `check`": "One cell, and the check in it that catches the bug.",
    "`message`": "A regular expression that is searched for in the failure's message.",
    "`sample`": "For a bug of the blind sample: `caught` or `missed`, at first try.",
    "`gap`": "For a missed bug that is still not caught, in place of cell, check and message: what the suites lack.",
}


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|").replace("*", "\\*") for cell in cells) + " |"


def commands_page() -> Iterator[str]:
    yield from (HEADER, "# Commands", "")
    yield "Settings, patterns and exit codes are explained in [Running the matrix](running.md)."
    group: Any = typer.main.get_command(app)
    of_run = _arguments(group.commands["run"])
    for name, command in group.commands.items():
        arguments = _arguments(command)
        shared = [usage for usage, meaning in arguments.items() if name != "run" and of_run.get(usage) == meaning]
        yield from ("", f"## {name}", "", (command.help or "").strip())
        if own := [_row(f"`{usage}`", meaning) for usage, meaning in arguments.items() if usage not in shared]:
            yield from ("", _row("argument", "meaning"), _row("---", "---"), *own)
        if shared:
            flags = ", ".join(f"`{usage.split()[0].rstrip(',')}`" for usage in shared)
            yield from ("", f"Arguments shared with [`run`](#run): {flags}.")


def _arguments(command: Any) -> dict[str, str]:
    """The help of each visible argument, by its usage."""
    arguments = {}
    for parameter in command.params:
        if getattr(parameter, "hidden", False):
            continue
        if parameter.param_type_name == "argument":
            usage = parameter.metavar or parameter.name.upper()
        else:
            value = "" if parameter.is_flag else parameter.metavar or parameter.name.upper()
            usage = f"{', '.join(parameter.opts)} {value}".strip()
        arguments[usage] = parameter.help or ""
    return arguments


def support_page(support: Path = SUPPORT) -> Iterator[str]:
    seen = json.loads(support.read_text())
    suites = find_suites()
    plan = make_plan(Settings(), suites, detect("cpu"))
    yield from (HEADER, "# What has run where", "")
    yield "`CPU 1 2 4` means that the cells with those device counts have passed on CPU ranks, and `GPU` the same on"
    yield "CUDA. A count in parentheses ended as a known issue. `written` means that the cells are implemented and have"
    yield f"passed nowhere yet. {_ON_A_SHIM} marks a result that rests on a [shim](verdicts.md#shims-and-patches)."
    yield from ("", "The tables are drawn from real runs. `nox -s docs -- results/latest` adds one, which may be of")
    yield "only some cells. It must be without `-k`, `--env`, named stacks or planted faults. A run on CPU must be on"
    yield "the locked versions. A run on GPUs may be on any, and the next section names them."
    yield from ("", "## On GPUs", "", *_on_gpus(plan.cells, seen))
    for suite in suites:
        cells = [planned for planned in plan.cells if planned.cell.suite == suite.name]
        yield from ("", f"## {suite.name}", "", _row("strategy", *suite.matrix.precision))
        yield _row(*["---"] * (1 + len(suite.matrix.precision)))
        for strategy in suite.matrix.strategy:
            groups = (
                [one for one in cells if (one.cell.strategy, one.cell.precision) == at]
                for at in product([strategy], suite.matrix.precision)
            )
            yield _row(f"`{strategy}`", *(_status(group, seen) for group in groups))
        yield from _across_nodes(suite, seen)
        shims = {shim for place in seen["shims"].values() for one in cells for shim in place.get(one.id, [])}
        yield from _remarks(suite, sorted(shims))


def _across_nodes(suite: Suite, seen: dict[str, dict[str, Any]]) -> Iterator[str]:
    for accelerator, place in _PLACES.items():
        shims = seen["shims"].get(accelerator, {})
        cells = [
            (f"`{name.partition('/')[2]}`" if outcome == Outcome.PASSED else f"(`{name.partition('/')[2]}`)")
            + (_ON_A_SHIM if name in shims else "")
            for name, outcome in seen["cells"].get(accelerator, {}).items()
            if (cell := CellName.parse(name)) and cell.suite == suite.name and cell.nodes > 1
        ]
        yield from ("", f"[Across nodes](nodes.md), on {place}: {', '.join(cells)}.") if cells else ()


def _on_gpus(cells: Sequence[PlannedCell], seen: dict[str, dict[str, Any]]) -> Iterator[str]:
    supported = [one for one in cells if one.outcome != "unsupported"]
    stacks = seen.get("gpu stacks", {})
    if ran := Counter((one.cell.suite, *stacks[one.id]) for one in supported if one.id in stacks):
        yield f"{ran.total()} of the {len(supported)} cells have a result from a GPU. The tables mark them."
        yield from ("", _row("suite", "cells", "GPU", "driver", "versions"), _row(*["---"] * 5))
        yield from (_row(suite, str(count), *stack) for (suite, *stack), count in ran.items())
    else:
        yield f"None of the {len(supported)} cells has run on a GPU."
    yield from ("", "These have not run on a GPU:", "", *(f"- {item}" for item in _NOT_ON_A_GPU))


def _status(cells: Sequence[PlannedCell], seen: dict[str, dict[str, Any]]) -> str:
    if all(planned.outcome == "unsupported" for planned in cells):
        return "unsupported"
    places = []
    for accelerator, place in _PLACES.items():
        outcomes, shims = seen["cells"].get(accelerator, {}), seen["shims"].get(accelerator, {})
        counts = [
            (f"{one.cell.devices}" if outcomes[one.id] == Outcome.PASSED else f"({one.cell.devices})")
            + (_ON_A_SHIM if one.id in shims else "")
            for one in cells
            if one.id in outcomes
        ]
        if counts:
            places.append(" ".join([place, *counts]))
    return ", ".join(places) or "written"


def _remarks(suite: Suite, shims: Sequence[str]) -> Iterator[str]:
    def where(rule: Rule) -> str:
        cells = ", ".join(f"`{pattern.text}`" for pattern in rule.cells) or "every cell"
        if rule.known_issue and rule.accelerators:
            cells += f" on {' and '.join(rule.accelerators).upper()}"
        return f"{', '.join(f'`{check}`' for check in rule.checks)} in {cells}" if rule.checks else cells

    def issue(rule: Rule) -> str:
        versions = ", ".join(f"`{version}`" for version in rule.versions) or "all versions"
        path = posixpath.normpath(f"../suites/{suite.name}/{rule.reproducer}")
        reproducer = f" [Reproducer]({path})." if rule.reproducer else ""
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


def bugs_page(bugs: Sequence[Bug]) -> Iterator[str]:
    caught = [bug for bug in bugs if not bug.gap]
    packages = {bug.package for bug in caught}
    yield from (HEADER, "# Released bugs", "", _REPLAYING, "", "## Caught", "")
    yield from (f"{plural(len(caught), 'bug')} in {plural(len(packages), 'framework')}.", "")
    yield from (_row("bug", "package", "fails", "passes", "cell", "check"), _row(*["---"] * 6))
    yield from (_row(*_releases(bug), f"`{bug.cell}`", f"`{bug.check}`") for bug in caught)
    if sample := [bug for bug in bugs if bug.sample]:
        yield from ("", "## Recall", "", _SAMPLING, "", *_recall(sample))
    yield from ("", "## Adding a bug", "")
    yield "Add a `[[bug]]` to [released-bugs.toml](../released-bugs.toml), replay it, and run `nox -s docs`."
    yield from ("", _row("key", "meaning"), _row("---", "---"), *(_row(*item) for item in _BUG_KEYS.items()))


def _releases(bug: Bug) -> tuple[str, ...]:
    return f"[{bug.description}]({bug.link})", bug.package, bug.fails, bug.passes or "no fix"


def _recall(sample: Sequence[Bug]) -> Iterator[str]:
    at_first, now = sum(bug.sample == "caught" for bug in sample), sum(not bug.gap for bug in sample)
    yield f"Of {plural(len(sample), 'bug')}, the suites caught **{at_first} at first try**. They now catch {now}."
    yield from ("", _row("bug", "package", "fails", "passes", "first try", "now"), _row(*["---"] * 6))
    yield from (_row(*_releases(bug), str(bug.sample), f"missed: {bug.gap}" if bug.gap else "caught") for bug in sample)


def add_runs(runs: Sequence[Path], support: Path = SUPPORT) -> None:
    """Each run is a folder of results, or its results.json."""
    seen = json.loads(support.read_text())
    for run in runs:
        record = _whole_cells(run / "results.json" if run.is_dir() else run)
        outcomes, shims = (seen[part].setdefault(record.accelerator, {}) for part in ("cells", "shims"))
        stacks = seen.setdefault("gpu stacks", {}) if record.accelerator == "cuda" else {}
        for cell in record.cells:
            if cell.outcome in (*WENT_WRONG, Outcome.FLAKY, Outcome.PASSED, Outcome.KNOWN_ISSUE):
                outcomes.pop(cell.id, None)
                shims.pop(cell.id, None)
                stacks.pop(cell.id, None)
            if cell.outcome in (Outcome.PASSED, Outcome.KNOWN_ISSUE):
                outcomes[cell.id] = cell.outcome
                if record.accelerator == "cuda":
                    stacks[cell.id] = _gpu_stack(record, cell.id.partition("/")[0])
                if cell.shims:
                    shims[cell.id] = sorted(cell.shims)
    support.write_text(json.dumps(seen, indent=1, sort_keys=True) + "\n")


def _gpu_stack(record: Record, suite: str) -> list[str]:
    """The cards, the drivers and the frameworks' versions."""
    machines = record.stack.machines
    cards = sorted({gpu.name for machine in machines for gpu in machine.gpus})
    drivers = sorted({machine.driver for machine in machines if machine.driver})
    versions = [f"{package} {version}" for package, version in frameworks(record)[suite].items()]
    return [", ".join(part) for part in (cards, drivers, versions)]


def _whole_cells(path: Path) -> Record:
    """The table speaks of all of a cell's checks, and off CUDA of the locked versions."""
    if not path.is_file():
        raise SystemExit(f"There is no run at {path}.")
    record = Record.model_validate_json(path.read_bytes())
    unlocked = {
        "--with": record.overrides,
        **{f"--{key}": given for key, given in record.own_stack.items()},
        f"--runtime {record.runtime}": record.runtime in ("current", "path"),
    }
    changes = {
        "-k": record.keyword,
        "--env": record.env,
        **({} if record.accelerator == "cuda" else unlocked),
        "stacks": any("stack" in cell.axes for cell in record.cells),
        "planted faults": any("fault" in cell.axes for cell in record.cells),
    }
    if used := [name for name, value in changes.items() if value]:
        raise SystemExit(
            f"{path} is a run with {' and '.join(used)}. The table takes whole cells, on CPU of the locks."
        )
    return record


def pages() -> dict[Path, str]:
    lines = {"commands.md": commands_page(), "support.md": support_page(), "released-bugs.md": bugs_page(read_bugs())}
    return {DOCS / name: "\n".join(page) + "\n" for name, page in lines.items()}


if __name__ == "__main__":
    add_runs([Path(argument) for argument in sys.argv[1:]])
    for path, text in pages().items():
        path.write_text(text)
