"""The first event of a run: its settings, machines and sources, and its planned cells."""

import shlex
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from trainmatrix import __version__
from trainmatrix.base import resources
from trainmatrix.base.files import files_digest, folder_digest
from trainmatrix.base.secrets import Masker
from trainmatrix.base.text import some
from trainmatrix.config.pytest_settings import unused_above
from trainmatrix.config.settings import Settings
from trainmatrix.config.suites import Suite, passed_over
from trainmatrix.execution.executor import Executor
from trainmatrix.planning.plan import Plan, PlannedCell
from trainmatrix.results import events
from trainmatrix.results.record import Outcome, Record, Shard, StackRecord, SuiteStack
from trainmatrix_kit.wire.names import FAULT


def describe_run(run: str, settings: Settings, plan: Plan, executor: Executor, masker: Masker) -> events.RunStarted:
    kit = folder_digest(resources.KIT, settings.results)
    sources = {name: _sources(suite, settings, kit) for name, suite in plan.suites.items()}
    suites = {name: SuiteStack(sources=sources[build.suite.name]) for name, build in plan.builds.items()}
    shard = settings.shard and Shard(
        index=settings.shard[0], count=settings.shard[1], plan=plan.digest, cells=list(plan.whole)
    )
    baseline = _first_stack(settings, None)
    asked = {"image": settings.image, "python": settings.python, "requirements": settings.requirements}
    # Named stacks may all have replaced it.
    used = {
        key: given
        for key, given in asked.items()
        if any(getattr(one.stack, key) == given for one in plan.builds.values())
    }
    record = Record(
        runtime=executor.runtime,
        accelerator=plan.hardware.accelerator,
        run=run,
        version=__version__,
        started=datetime.now(UTC),
        seed=settings.seed,
        keyword=settings.keyword,
        strict=settings.strict,
        max_slowdown=settings.max_slowdown,
        shard=shard,
        baseline=baseline,
        baselines={
            name: first
            for name, suite in plan.suites.items()
            if (first := _first_stack(settings, suite)) and first != baseline
        },
        own_stack={key: masker.text(str(given)) for key, given in used.items() if given},
        overrides=masker.value(settings.overrides),
        env=masker.env(settings.env),
        notes=masker.value([*plan.hardware.notes, *dict.fromkeys(_left_unused(settings, plan))]),
        stack=StackRecord(machines=list(executor.machines), suites=suites),
        cells=[],
    )
    cells = as_planned(plan.cells, settings, masker)
    return events.RunStarted(
        record=record, settings=_stored(settings, record, masker), cells=cells, partial=plan.partial
    )


def as_planned(cells: Iterable[PlannedCell], settings: Settings, masker: Masker) -> list[events.Planned]:
    options = [*settings.repeating(masker), *([f"-k {shlex.quote(settings.keyword)}"] if settings.keyword else [])]
    site = f"--ray {shlex.quote(masker.text(settings.ray))}" if settings.ray else "--slurm"

    def again(planned: PlannedCell) -> str:
        if planned.on:
            where = [site] if settings.site != "local" else []
            return " ".join(["trainmatrix scan", *where, "--on", shlex.quote(",".join(planned.on)), *options])
        spread = [f"--nodes {planned.cell.nodes}", site] if planned.cell.nodes > 1 else []
        return " ".join(["trainmatrix run", shlex.quote(planned.cell.with_axis(FAULT, None).id), *spread, *options])

    return [
        events.Planned(
            id=planned.id,
            outcome=planned.outcome and Outcome(planned.outcome),
            reason=planned.reason,
            again=again(planned) if planned.runs else None,
        )
        for planned in cells
    ]


def _first_stack(settings: Settings, suite: Suite | None) -> str | None:
    return next(
        (
            stack.name or None
            for stack in (settings.stacks_for(suite) if suite else settings.stacks)
            if settings.selects(stack)
        ),
        None,
    )


def _sources(suite: Suite, settings: Settings, kit: str) -> str:
    """A script's folder also holds what the script writes, so only the files that its arguments name count."""
    for path in (suite.workdir / test.partition("::")[0] for test in suite.tests):
        kit = folder_digest(path, settings.results, kit) if path.is_dir() else files_digest([path], kit)
    if not suite.script:
        return folder_digest(suite.directory, settings.results, kit)
    return files_digest([suite.directory / word for word in suite.script], kit)


def _left_unused(settings: Settings, plan: Plan) -> Iterator[str]:
    """What the user may believe to be part of the run, and is not."""
    for folder in passed_over(() if settings.script else settings.suites):
        yield f"{folder} holds tests or suites, but has no suite.toml of its own, so it was not run"
    for build in plan.builds.values():
        suite, name = build.suite, build.suite.name
        if not suite.command and not suite.script and (files := unused_above(suite.workdir)):
            yield (
                f"{name} does not use {some([*map(str, files)], 4)}, which a plain pytest in its folder would: "
                "only files inside a suite count. Give it a pytest.ini of its own"
            )
        given = build.env_on(plan.hardware.accelerator)
        if options := given.get("PYTEST_ADDOPTS"):
            yield f"{name} ran with PYTEST_ADDOPTS={shlex.quote(options)}, which may have left tests out"
        if given.get("PYTHONOPTIMIZE"):
            yield "PYTHONOPTIMIZE is not passed on to cells, since it would turn their assertions off"


def _stored(settings: Settings, record: Record, masker: Masker) -> dict[str, Any]:
    """The settings as a file would give them, with `auto` decided, paths made absolute and secrets masked."""
    stored = settings.absolute().replace(
        runtime=record.runtime.partition("+")[0],
        accelerator=record.accelerator,
        overrides=tuple(record.overrides),
        env=record.env,
        script=settings.script and tuple(map(masker.text, settings.script)),
        stack={
            name: table.replace(overrides=tuple(map(masker.text, table.overrides)), env=masker.env(table.env))
            for name, table in settings.stack.items()
        },
        base_image=masker.value(settings.base_image),
        ray=masker.value(settings.ray),
    )
    return stored.model_dump(mode="json", by_alias=True, exclude={"results"}, exclude_none=True)
