"""The commands that plan and run cells."""

import json
import shlex
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.base.secrets import masking_errors
from trainmatrix.base.text import plural
from trainmatrix.cli.options import Flags, chooses_runtime
from trainmatrix.config.settings import Settings, load_settings

if TYPE_CHECKING:
    from trainmatrix.execution.resume import Earlier
    from trainmatrix.planning.plan import Plan


def run(
    flags: Flags,
    resume: Annotated[bool, typer.Option("--resume", help="Finish the latest run.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Run the latest run's failed cells again.")] = False,
) -> None:
    """Build what is missing, run the cells, and write the reports."""
    _run(flags, resume=resume, failed=failed)


def check(
    flags: Flags,
    script: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- SCRIPT [ARGUMENT]...", help="What would follow torchrun, with placeholders."),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish the latest run.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Run the latest run's failed cells again.")] = False,
) -> None:
    """Check that your own torch script computes the same on every device count and precision."""
    flags = flags | {"script": script}
    if not (resume or failed):
        if not load_settings(flags).script:
            raise UsageError("Give a script, as in: trainmatrix check -- train.py --batch {16/devices}")
        # The settings' patterns are for suites.
        flags["patterns"] = ["*"]
    _run(flags, resume=resume, failed=failed)


def _run(flags: Flags, *, resume: bool, failed: bool) -> None:
    from trainmatrix.cli.progress import Terminal, show_progress
    from trainmatrix.execution.sites import open_site
    from trainmatrix.reports.terminal import print_summary, say
    from trainmatrix.workflows.run import execute

    settings, earlier = _settings(flags, resume=resume, failed=failed)
    console = Terminal()
    with open_site(settings) as site:
        plan, resumed = site.plan, None
        if earlier and resume:
            plan, resumed = earlier.its_cells(plan), earlier.folder
        elif earlier:
            # What is left of a shard is no longer that shard of its plan.
            settings, plan = settings.replace(shard=None), _failed_cells(earlier, plan)
        if settings.max_slowdown and len({build.stack.name for build in plan.builds.values()}) < 2 and not earlier:
            raise UsageError(
                "--max-slowdown holds a run's stacks against its first, and this run has one. Add --versions or "
                "[stack.NAME] tables. For two runs, give each --launches, and give the bound to `trainmatrix compare`."
            )
        say(console, f"accelerator: {site.hardware}")
        with show_progress(console, auto_runtime=chooses_runtime(settings)) as progress:
            record = execute(settings, plan, watchers=[progress], open_executor=site.open_executor, resume=resumed)
    print_summary(record, console)
    say(console, f"report: {settings.results / record.run / 'report.html'}")
    if record.interrupted:
        where = f" --results {shlex.quote(str(flags['results']))}" if flags["results"] else ""
        say(console, f"The run was interrupted; `trainmatrix run --resume{where}` finishes it.")
    raise typer.Exit(record.exit_code())


def _settings(flags: Flags, *, resume: bool, failed: bool) -> "tuple[Settings, Earlier | None]":
    """The settings, and the run to go on from, if any."""
    from trainmatrix.execution.resume import latest_run

    settings = load_settings(flags)
    if not resume and not failed:
        return settings, None
    if resume and failed:
        raise UsageError("--resume finishes the latest run and --failed starts a new one. Give one of them.")
    earlier = latest_run(settings.results)
    settings = load_settings(flags, earlier.settings())
    earlier.require_secrets(list(settings.env), settings.overrides, settings.script or ())
    return settings, earlier


def _failed_cells(earlier: "Earlier", plan: "Plan") -> "Plan":
    plan = earlier.failed_cells(plan)
    if not plan.cells:
        raise MachineryError(f"No cell ran: none of these went wrong in the latest run, {earlier.folder}.")
    return plan


def plan(
    flags: Flags,
    as_json: Annotated[bool, typer.Option("--json", help='Print {"cells": [{"id": ...}]}.')] = False,
    assume: Annotated[
        str | None,
        typer.Option("--assume", metavar="4x8xH100", help="Plan for so many nodes, with so many of these cards each."),
    ] = None,
) -> None:
    """List the cells, and why any will not run. Builds nothing."""
    made, hardware = _plan_of(load_settings(flags), assume)
    notes = made.hardware.notes
    if as_json:
        cells = [
            {"id": cell.id, "axes": cell.cell.axes, "runs": cell.runs, "outcome": cell.outcome, "reason": cell.reason}
            for cell in made.cells
        ]
        print(json.dumps({"accelerator": made.hardware.accelerator, "notes": notes, "cells": cells}, indent=1))
        return
    width = max((len(cell.id) for cell in made.cells), default=0)
    for cell in made.cells:
        print(cell.id if cell.runs else f"{cell.id:{width}}  {cell.outcome}: {cell.reason}")
    for note in notes:
        print(f"note: {note}")
    counts = Counter(cell.outcome or "to run" for cell in made.cells)
    tally = ", ".join(f"{counts[kind]} {kind}" for kind in ("to run", "skipped", "unsupported"))
    print(f"{plural(len(made.cells), 'cell')} on {hardware}: {tally}")


def _plan_of(settings: Settings, assume: str | None) -> "tuple[Plan, str]":
    """With a description of the hardware that it is for."""
    from trainmatrix.config.scripts import suites_of
    from trainmatrix.execution.sites import open_site
    from trainmatrix.planning.assumed import assumed_nodes
    from trainmatrix.planning.plan import make_plan

    if assume is None:
        with open_site(settings) as site:
            return site.plan, site.hardware
    nodes = assumed_nodes(assume)
    if settings.accelerator not in ("auto", nodes[0].accelerator):
        raise UsageError(f"--assume {assume} cannot go with --accelerator {settings.accelerator}. Give one of them.")
    made = make_plan(settings, suites_of(settings), *nodes)
    return made, f"{nodes[0].describe()} on {plural(len(nodes), 'assumed node')}"


def shell(
    flags: Flags,
    cell: Annotated[str, typer.Argument(metavar="CELL", help="The cell's name, or a pattern that matches only it.")],
) -> None:
    """Open a shell in a cell's runtime, in its suite's folder, with its variables set and its GPUs leased."""
    import sys
    import time

    from trainmatrix.execution import by_hand
    from trainmatrix.execution.builds import runtime_for
    from trainmatrix.execution.sites.leases import open_leases
    from trainmatrix.planning.plan import plan_here
    from trainmatrix.results.store import new_run_name
    from trainmatrix.stacks.needs import Needs

    settings = load_settings(flags | {"patterns": [cell], "shard": "1/1", "quick": False})
    plan = plan_here(settings)
    masker = settings.masker(plan.suites.values())

    def print_line(line: str) -> None:
        print(masker.text(line), file=sys.stderr)

    planned = by_hand.only_cell(plan, cell)
    if not planned.runs:
        print_line(f"A run would leave this cell {planned.outcome}: {planned.reason}")
    choices = [gpu.uuid for gpu in plan.hardware.eligible(planned.cell.devices, planned.capability)]
    count = min(planned.cell.devices, len(choices))
    with (
        masking_errors(masker),
        runtime_for(settings, plan.hardware, new_run_name(), plan.builds.values()) as opened,
        open_leases() as leases,
    ):
        environment = opened.prepare(Needs.of(plan.builds[planned.cell.build]), print_line)
        gpus = leases.take(choices, count) if count else ()
        if gpus is None:
            print_line(f"Waiting for {count} of the GPUs that other runs hold.")
        while gpus is None:
            time.sleep(0.5)
            gpus = leases.take(choices, count)
        print_line(
            f"{planned.id} in {environment.name}. Run its checks with: {by_hand.launch_line(plan, settings, planned)}"
        )
        code = environment.shell(by_hand.variables(plan, settings, planned), gpus)
    raise typer.Exit(code)
