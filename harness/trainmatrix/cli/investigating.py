"""The commands that run cells many times to answer a question."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainmatrix.base.errors import MachineryError
from trainmatrix.cli.options import Flags, chooses_runtime
from trainmatrix.config.settings import Settings, load_settings

if TYPE_CHECKING:
    from packaging.version import Version
    from rich.console import Console

    from trainmatrix.workflows.bisect import Boundary, ReleaseResult
    from trainmatrix.workflows.selftest import Detection


def bisect(
    flags: Flags,
    patterns: Annotated[list[str], typer.Argument(metavar="PATTERN...", help="The cells that break.")],
    package: Annotated[str, typer.Option("--package", metavar="NAME", help="The package whose releases to try.")],
    good: Annotated[str, typer.Option("--good", metavar="VERSION", help="A release with which the cells pass.")],
    bad: Annotated[
        str,
        typer.Option(
            "--bad",
            metavar="VERSION",
            help="A release with which they fail. If it is older than --good, the release with the fix is found.",
        ),
    ],
    pre: Annotated[bool, typer.Option("--pre", help="Try pre-releases too.")] = False,
) -> None:
    """Find the first release of a package that breaks the cells, or that fixes them."""
    import os

    from trainmatrix.cli.progress import Terminal, show_progress
    from trainmatrix.planning.plan import Plan, plan_here
    from trainmatrix.reports.terminal import say
    from trainmatrix.results.record import Record
    from trainmatrix.stacks.releases import list_releases
    from trainmatrix.workflows.bisect import Bisection, ask, between
    from trainmatrix.workflows.run import execute

    settings = load_settings(flags | {"patterns": patterns, "shard": "1/1"})
    question, plan, console = ask(package, good, bad, settings), plan_here(settings), Terminal()
    listed = list_releases(question.package, os.environ, lambda warning: say(console, warning, "yellow"))
    releases = between(question, listed, pre=pre)
    say(console, f"{len(releases)} releases of {package} from {good} to {bad}")

    def run(release: "Version", settings: Settings, plan: Plan) -> Record:
        say(console, f"\nTrying {package} {release}", "bold")
        with show_progress(console) as progress:
            return execute(settings, plan, watchers=[progress], latest=False)

    def show(result: "ReleaseResult") -> None:
        say(console, f"{package} {result.release} is {result.judgement}: {result.why}")

    bisection = Bisection(question=question, releases=releases, settings=settings, plan=plan, execute=run, report=show)
    boundary, results = bisection.run()
    _print_answer(package, boundary, results, console)
    say(console, f"report: {settings.results / results[boundary.first_bad].record.run / 'report.html'}")


def _print_answer(
    package: str, boundary: "Boundary", results: "dict[Version, ReleaseResult]", console: "Console"
) -> None:
    from trainmatrix.analysis.stacks import differences
    from trainmatrix.base.text import some
    from trainmatrix.reports.changes import print_differences
    from trainmatrix.reports.terminal import print_failures, say

    good, bad = results[boundary.last_good].record, results[boundary.first_bad].record
    print_failures(bad, console)
    if not bad.exit_code():
        say(console, f"\n{results[boundary.first_bad].why}")
    # A release may bring other versions of its dependencies, and one of those may be the cause.
    moved = differences(bad, good) if boundary.last_good > boundary.first_bad else differences(good, bad)
    print_differences([each for each in moved if each.package], console)
    if fixed := boundary.last_good > boundary.first_bad:
        say(console, f"\nlast bad release: {package} {boundary.first_bad}")
        say(console, f"first good release: {package} {boundary.last_good}, which fixed it", "bold")
    else:
        say(console, f"\nlast good release: {package} {boundary.last_good}")
        say(console, f"first bad release: {package} {boundary.first_bad}", "bold")
    if boundary.untestable:
        untestable = some([str(release) for release in boundary.untestable], 10)
        say(
            console,
            f"{untestable} could not be tested, so the fault may have {'ended' if fixed else 'begun'} there",
            "yellow",
        )


def repro(
    flags: Flags,
    cell: Annotated[str, typer.Argument(metavar="CELL", help="The cell's name, or a pattern that matches only it.")],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write. Default: repro.")] = Path(
        "repro"
    ),
) -> None:
    """Run one cell, and write a folder that shows its failure to someone who has no trainmatrix."""
    import shlex
    from dataclasses import replace

    from trainmatrix.base.files import require_empty
    from trainmatrix.base.secrets import masking_errors
    from trainmatrix.cli.progress import Terminal, show_progress
    from trainmatrix.execution.builds import runtime_for
    from trainmatrix.execution.by_hand import only_cell
    from trainmatrix.planning.plan import plan_here
    from trainmatrix.reports.terminal import print_failures, say
    from trainmatrix.results.record import Outcome
    from trainmatrix.stacks.needs import Needs
    from trainmatrix.workflows.repro import Reproducer
    from trainmatrix.workflows.run import execute
    from trainmatrix_kit.wire.protocol import JOBS_VARIABLE

    require_empty("--out", out)
    settings = _settings_for(cell, flags | {"patterns": [cell], "shard": "1/1", "quick": False})
    plan, console = plan_here(settings), Terminal()
    planned = only_cell(plan, cell)
    listing = replace(plan, cells=(replace(planned, env={**planned.env, JOBS_VARIABLE: "1"}),))
    with show_progress(console, auto_runtime=chooses_runtime(settings)) as progress:
        record = execute(settings, listing, watchers=[progress], latest=False)
    if record.interrupted:
        raise typer.Exit(130)
    result = record.cells[0]
    if result.outcome in (Outcome.SKIPPED, Outcome.UNSUPPORTED, Outcome.NOT_RUN):
        why = next(iter(record.problems), result.reason)
        raise MachineryError(f"There is nothing to show: {result.id} is {result.outcome}. {why}")
    print_failures(record, console)
    build = plan.builds[planned.cell.build]
    with (
        masking_errors(settings.masker([build.suite])),
        runtime_for(settings, plan.hardware, record.run, [build]) as opened,
    ):
        environment = opened.prepare(Needs.of(build), lambda _: None)
        reproducer = Reproducer(settings=settings, plan=plan, record=record, environment=environment)
        reproducer.write(out)
    if not reproducer.failures():
        say(console, f"\n{result.id} {result.outcome} here, so the folder shows no failure.", "yellow")
    say(console, f"\nWrote {out}. Its ISSUE.md is the text of a report. To try it, in a new environment:")
    say(console, f"  cd {shlex.quote(str(out))} && pip install -r requirements.txt && python repro.py")


def _settings_for(cell: str, flags: Flags) -> Settings:
    """A cell of a stack that only the latest run's --versions named gets that run's settings."""
    from trainmatrix.execution.resume import latest_run
    from trainmatrix.results.store import LATEST

    settings = load_settings(flags)
    if "+stack=" not in cell or settings.versions or not (settings.results / LATEST).exists():
        return settings
    earlier = latest_run(settings.results)
    if not earlier.settings().get("versions") or all(each.id != cell for each in earlier.history.start.cells):
        return settings
    return load_settings(flags, earlier.settings())


def selftest(
    flags: Flags,
    faults: Annotated[
        list[str] | None, typer.Option("--fault", metavar="NAME", help="Only this fault. Repeatable.")
    ] = None,
    all_checks: Annotated[
        bool, typer.Option("--all-checks", help="Run every check on each fault, not only those meant to catch it.")
    ] = False,
) -> None:
    """Plant known faults and show which check catches each."""

    from trainmatrix.cli.progress import Terminal, show_progress
    from trainmatrix.execution.sites import open_site
    from trainmatrix.reports.terminal import say
    from trainmatrix.workflows.run import execute
    from trainmatrix.workflows.selftest import Result, choose, judge, left_out, with_controls

    settings = load_settings(flags).replace(retries=0, quick=False, shard=None, keyword=None)
    # It runs on this machine unless it is told otherwise, also where the settings name a cluster for runs.
    site = {key: flags[key] and getattr(settings, key) for key in ("ray", "slurm", "nodes")}
    settings, console = (
        settings.replace(launches=None, max_slowdown=None, **site | {"slurm": bool(site["slurm"])}),
        Terminal(),
    )
    with open_site(settings) as opened:
        chosen = choose(opened.plan, faults or [], all_checks=all_checks)
        for reason, count in Counter(one.planned.reason for one in chosen if not one.planned.runs).items():
            say(console, f"not planted in {count} cells: {reason}", "yellow")
        if not (plantings := [one for one in chosen if one.planned.runs]):
            raise MachineryError("This machine can run none of the faults' cells. Try --accelerator cpu.")
        say(console, "Cells named CELL+fault=NAME have a fault planted, and should fail.")
        with show_progress(console, auto_runtime=chooses_runtime(settings)) as progress:
            plan = with_controls(opened.plan, plantings)
            record = execute(settings, plan, watchers=[progress], open_executor=opened.open_executor, latest=False)

    detections = list(judge(plantings, record))
    _print_detections(console, detections)
    for reason, names in left_out(chosen).items():
        say(console, f"planted in no cell ({reason}): {', '.join(names)}", "yellow")
    for problem in record.problems:
        say(console, problem, "red")
    say(console, f"report: {settings.results / record.run / 'report.html'}")
    if record.interrupted or record.problems:
        raise typer.Exit(130 if record.interrupted else 3)
    raise typer.Exit(int(any(detection.result != Result.CAUGHT for detection in detections)))


def _print_detections(console: "Console", detections: "list[Detection]") -> None:
    from trainmatrix.reports.terminal import say
    from trainmatrix.workflows.selftest import Result

    name = None
    for detection in detections:
        if detection.planting.name != name:
            name = detection.planting.name
            say(console, f"\n{name}: {detection.planting.fault.description}", "bold")
        caught = detection.result == Result.CAUGHT
        verdict = f"caught by {', '.join(detection.catchers)}" if caught else detection.result.upper()
        say(console, f"  {detection.planting.control}: {verdict}", "green" if caught else "red")
        for line in detection.message.splitlines()[:2]:
            say(console, f"    {line}", "dim")
    counts = Counter(detection.result for detection in detections)
    faults = len({(detection.planting.name, detection.planting.fault) for detection in detections})
    tally = ", ".join(f"{counts[result]} {result}" for result in Result if counts[result])
    say(console, f"\n{faults} faults, planted {len(detections)} times: {tally}", "bold")
