"""The command that builds images and environments, and exports them."""

import shlex
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.base.secrets import Masker, masking_errors
from trainmatrix.cli.options import Flags, chooses_runtime
from trainmatrix.config.settings import Settings, load_settings

if TYPE_CHECKING:
    from rich.console import Console

    from trainmatrix.planning.plan import Build, Plan
    from trainmatrix.runtimes.interface import Environment, Runtime


def build(
    flags: Flags,
    names: Annotated[list[str] | None, typer.Argument(metavar="[SUITE]...", help="Default: all.")] = None,
    out: Annotated[
        Path | None,
        typer.Option("--export", metavar="DIR", help="Also write all that a machine with no network needs."),
    ] = None,
) -> None:
    """Build the suites' images or environments, and run nothing."""
    from trainmatrix.base.files import require_empty
    from trainmatrix.cli.progress import Terminal, runtime_line
    from trainmatrix.config.scripts import suites_of
    from trainmatrix.execution.builds import runtime_for, runtime_options
    from trainmatrix.planning.hardware import Hardware, detect
    from trainmatrix.planning.plan import make_plan
    from trainmatrix.reports.terminal import say
    from trainmatrix.results.store import new_run_name
    from trainmatrix.workflows.export import OWN_WHEELS, export

    settings = load_settings(flags | {"patterns": names or ["*"], "shard": "1/1"})
    if out:
        require_empty("--export", out)
        settings = _for_export(settings)
    # An export is for another machine, whose GPUs this one need not have.
    hardware = Hardware(accelerator="cuda") if out and settings.accelerator == "cuda" else detect(settings.accelerator)
    plan, console, run = make_plan(settings, suites_of(settings), hardware), Terminal(), new_run_name()
    masker = settings.masker(plan.suites.values())
    with masking_errors(masker), runtime_for(settings, hardware, run, plan.builds.values()) as opened:
        say(console, runtime_line(opened.name, hardware.accelerator, chooses_runtime(settings)))
        built = _build_all(opened, plan, masker, console)
        if out:
            export(out, built, runtime_options(settings, hardware, run), lambda line: say(console, line))
            folder = shlex.quote(str(out))
            say(console, f"Wrote {out}. On the other machine, with the same stack options:")
            say(console, f"  pip install --no-index --find-links {folder}/{OWN_WHEELS} trainmatrix")
            say(console, f"  trainmatrix run --from {folder}")


def _for_export(settings: Settings) -> Settings:
    if settings.export or settings.runtime == "current":
        given = "--from" if settings.export else "--runtime current"
        raise UsageError(f"--export cannot be used with {given}, which builds nothing.")
    if settings.runtime != "apptainer" or settings.common_stack.image_is_file:
        return settings
    # Apptainer reads the archive that the engines write, so no SIF is made here.
    return settings.replace(runtime="docker" if shutil.which("docker") else "podman")


def _build_all(
    runtime: "Runtime", plan: "Plan", masker: Masker, console: "Console"
) -> "dict[str, tuple[Build, Environment]]":
    import contextlib
    import queue

    from trainmatrix.base.processes import catch_interruptions
    from trainmatrix.cli.progress import show_progress
    from trainmatrix.execution.builds import BuildQueue, BuildUpdate, Built
    from trainmatrix.execution.executor import Building, Unavailable
    from trainmatrix.reports.terminal import say

    inbox: queue.SimpleQueue[BuildUpdate] = queue.SimpleQueue()
    left, failures, built = len(plan.builds), [], {}
    with (
        catch_interruptions() as interruption,
        show_progress(console) as progress,
        contextlib.closing(BuildQueue(runtime, plan.builds, inbox.put)),
    ):
        while left and not interruption.requested:
            try:
                update = inbox.get(timeout=0.1)
            except queue.Empty:
                continue
            left -= isinstance(update, Built | Unavailable)
            match update:
                case Building():
                    progress(Building(update.build, masker.value(update.line)))
                case Built(name, environment):
                    built[name] = plan.builds[name], environment
                    say(console, f"{name}: {environment.name} {'was built' if environment.built else 'is up to date'}")
                    for note in environment.overrides.notes:
                        say(console, masker.text(f"  {note}"))
                case Unavailable(skipped=True):
                    say(console, masker.text(f"{update.build} is skipped: {update.reason}"), "yellow")
                case Unavailable():
                    failures.append(f"{update.build} could not be built: {update.reason}")
                case _:
                    raise update
    if interruption.requested:
        raise typer.Exit(130)
    if failures:
        raise MachineryError("\n".join(failures))
    return built
