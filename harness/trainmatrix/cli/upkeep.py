"""The commands that prepare and tidy a machine."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from trainmatrix.base import resources
from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.cli.options import Flags
from trainmatrix.config.settings import load_settings

_STYLES = {"ok": "green", "warning": "yellow", "problem": "red"}

_DAYS = 14


def doctor(flags: Flags) -> None:
    """Say whether this machine is ready for a run with these options, and what to do if not."""
    from trainmatrix.cli.progress import Terminal
    from trainmatrix.planning.hardware import examine
    from trainmatrix.reports.terminal import say
    from trainmatrix.workflows.doctor import diagnose

    settings, console = load_settings(flags), Terminal()
    hardware = examine(settings.accelerator)
    problems = []
    for finding in diagnose(settings, hardware):
        say(console, f"{finding.verdict:<8} {finding.subject:<16} {finding.seen}", _STYLES[finding.verdict])
        if finding.fix:
            say(console, f"{'':<25} fix: {finding.fix}")
        if finding.verdict == "problem":
            problems.append(finding.subject)
    say(console, f"not ready: {', '.join(dict.fromkeys(problems))}" if problems else "ready")
    raise typer.Exit(MachineryError.exit_code if problems else 0)


def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The new suite's folder, which gives it its name.")],
) -> None:
    """Write a working suite to start from. Overwrites nothing."""
    name = Path(os.path.abspath(directory)).name
    templates = sorted(path for path in resources.TEMPLATE.iterdir() if path.suffix in (".py", ".toml"))
    if taken := [path.name for path in templates if os.path.lexists(directory / path.name)]:
        raise UsageError(f"{directory} already has {', '.join(taken)}, so nothing was written. Give another folder.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for template in templates:
            with (directory / template.name).open("xb") as file:
                file.write(template.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot write a suite to {directory}: {error.strerror}.") from error
    print(f"Wrote the suite {name} to {directory}: {', '.join(path.name for path in templates)}")
    print(f"Run it:  trainmatrix run --suites {shlex.quote(str(directory))}")
    print("Then name your package in suite.toml, and put your own training loop in adapter.py.")


def clean(
    flags: Flags,
    days: Annotated[
        float | None,
        typer.Option("--days", metavar="N", min=0, help=f"Old means not used for this many days. Default: {_DAYS}."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove things of any age, and the latest run too.")
    ] = False,
    containers: Annotated[bool, typer.Option("--containers", help="Only orphaned containers.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="List what would go, and remove nothing.")] = False,
) -> None:
    """Remove this tool's old runs, images, environments, operators and orphaned containers. What is in use stays."""
    import contextlib
    import itertools
    import math
    import time

    from trainmatrix.runtimes.containers.engine import connect
    from trainmatrix.runtimes.containers.podman import Podman
    from trainmatrix.workflows import clean as leftovers

    if sum([days is not None, everything, containers]) > 1:
        raise UsageError("Give only one of --days, --all and --containers.")
    settings = load_settings(flags)
    before = math.inf if everything else time.time() - (_DAYS if days is None else days) * 86_400
    found = []
    try:
        engine = connect()
    except MachineryError as error:
        print(f"containers and images are left alone: {str(error).partition('; ')[0]}")
    else:
        found.append(leftovers.old_containers(engine))
        found += (
            [] if containers else [leftovers.old_images(engine, before), leftovers.old_operator_volumes(engine, before)]
        )
    if not containers:
        runs = leftovers.old_runs(settings.results, before, keep_latest=not everything)
        found += [leftovers.old_environments(before), leftovers.old_files(before), leftovers.old_clones(before), runs]
        found.append(leftovers.old_operator_folders(before))
        with contextlib.suppress(MachineryError):
            podman = Podman()
            found += [
                leftovers.old_podman_images(podman, before),
                leftovers.old_podman_operator_volumes(podman, before),
            ]

    removed = set()
    for leftover in itertools.chain(*found):
        if dry_run or leftover.remove():
            print(f"{'would remove' if dry_run else 'removed'} {leftover.kind} {leftover.name}")
            removed.add(leftover.kind)
        else:
            print(f"kept {leftover.kind} {leftover.name}, which a container uses")
    if not removed:
        print("nothing to remove")
    elif "image" in removed and not dry_run:
        print("The engine's build cache may still hold their layers; `docker builder prune` empties it, for all tools.")
