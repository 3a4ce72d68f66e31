"""The commands that run cells many times to answer a question."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from trainmatrix.base.errors import MachineryError
from trainmatrix.cli.options import Flags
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
    bad: Annotated[str, typer.Option("--bad", metavar="VERSION", help="A later one with which they do not.")],
    pre: Annotated[bool, typer.Option("--pre", help="Try pre-releases too.")] = False,
) -> None:
    """Find the first release of a package that breaks the cells."""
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
    print_differences([each for each in differences(good, bad) if each.package], console)
    say(console, f"\nlast good release: {package} {boundary.last_good}")
    say(console, f"first bad release: {package} {boundary.first_bad}", "bold")
    if boundary.untestable:
        untestable = some([str(release) for release in boundary.untestable], 10)
        say(console, f"{untestable} could not be tested, so the fault may have begun there", "yellow")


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
    from trainmatrix.planning.plan import plan_here
    from trainmatrix.reports.terminal import say
    from trainmatrix.workflows.run import execute
    from trainmatrix.workflows.selftest import Result, choose, judge, left_out, with_controls

    settings = load_settings(flags).replace(retries=0, quick=False, shard=None, keyword=None)
    plan = plan_here(settings)
    chosen = choose(plan, faults or [], all_checks=all_checks)
    console = Terminal()
    for reason, count in Counter(one.planned.reason for one in chosen if not one.planned.runs).items():
        say(console, f"not planted in {count} cells: {reason}", "yellow")
    if not (plantings := [one for one in chosen if one.planned.runs]):
        raise MachineryError("This machine can run none of the faults' cells. Try --accelerator cpu.")
    say(console, "Cells named CELL+fault=NAME have a fault planted, and should fail.")
    with show_progress(console, auto_runtime=settings.runtime == "auto") as progress:
        record = execute(settings, with_controls(plan, plantings), watchers=[progress], latest=False)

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
