"""Runs a plan: opens the journal and the executor, dispatches the cells, and writes the reports."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from trainmatrix.base.errors import MachineryError
from trainmatrix.base.processes import catch_interruptions
from trainmatrix.base.secrets import masking_errors
from trainmatrix.config.settings import Settings
from trainmatrix.execution.dispatcher import Concluded, Dispatcher, Transient, Update
from trainmatrix.execution.durations import load_durations, save_durations
from trainmatrix.execution.executor import OpenExecutor
from trainmatrix.execution.header import as_planned, describe_run
from trainmatrix.execution.resume import require_same_run
from trainmatrix.execution.sites.local import open_local
from trainmatrix.execution.timing import Timing
from trainmatrix.planning.plan import Plan, PlannedCell
from trainmatrix.reports import write_reports
from trainmatrix.results import events, journal
from trainmatrix.results.record import CellResult, Record, Scan, Suspect
from trainmatrix.results.replay import History, replay
from trainmatrix.results.store import RunFolder, new_run_name

Watcher = Callable[[Update], None]


class Round(NamedTuple):
    """What a scan knows so far, and the cells that it runs next."""

    scan: Scan
    suspects: list[Suspect]
    cells: Sequence[PlannedCell]


def execute(
    settings: Settings,
    plan: Plan,
    *,
    watchers: Sequence[Watcher] = (),
    open_executor: OpenExecutor = open_local,
    resume: Path | None = None,
    latest: bool = True,
    rounds: Callable[[Sequence[CellResult]], Round] | None = None,
) -> Record:
    """Build what is missing, run the plan's cells, and write the reports to `settings.results / record.run`.

    It prints nothing: `watchers` get every update. A signal, or a failure of the machinery once the run has begun, is
    recorded and not raised. `resume` is the folder of a run to finish, and `latest` says whether the link of that name
    moves to this run. For variables or checks of a single cell, or one cell many times, see `PlannedCell`.
    `rounds` adds cells to the plan: it is given the results of those that it added last, until it adds none.
    """
    masker = settings.masker(plan.suites.values())
    folder = RunFolder(resume or settings.results / new_run_name())
    with catch_interruptions() as interruption, contextlib.ExitStack() as whole_run:
        with masking_errors(masker), open_executor(settings, plan, folder.path.name) as executor:
            start = describe_run(folder.path.name, settings, plan, executor, masker)
            log, history = _reopen(folder, start, whole_run) if resume else _begin(folder, start, latest, whole_run)

            results: list[CellResult] = []

            def emit(update: Update) -> None:
                if rounds and isinstance(update, Concluded):
                    results.append(update.result)
                if not isinstance(update, Transient):
                    log.append(update)
                for watcher in watchers:
                    watcher(update)

            unfinished = [cell for cell in start.cells if cell.id not in history.finished]
            for watcher in watchers:
                watcher(start.model_copy(update={"cells": unfinished}))
            dispatcher = Dispatcher(
                plan=plan,
                history=history,
                retries=settings.retries,
                timing=Timing(plan, settings.timed_launches, settings.keyword),
                executor=executor,
                folder=folder,
                masker=masker,
                emit=emit,
            )
            try:
                finished = dispatcher.run(load_durations(plan), interruption)
                while rounds and finished:
                    scan, suspects, cells = rounds(results)
                    results.clear()
                    emit(events.RoundPlanned(scan=scan, suspects=suspects, cells=as_planned(cells, settings, masker)))
                    if not cells:
                        break
                    finished = dispatcher.run_more([planned for planned in cells if planned.runs], interruption)
                end = events.RunEnded(interrupted=not finished)
            except MachineryError as error:
                end = events.RunEnded(interrupted=interruption.requested, problem=masker.value(str(error)))
        record = _conclude(log, end)
        write_reports(record, folder.path)
        save_durations(plan, record)
    return record


def _begin(
    folder: RunFolder, start: events.RunStarted, latest: bool, stack: contextlib.ExitStack
) -> tuple[journal.Journal, History]:
    """`latest` moves only once the plan is on disk, so a run that cannot begin leaves the results as they were."""
    folder.create()
    try:
        log = stack.enter_context(journal.open_journal(folder.path / journal.FILE))
        log.append(start)
        if latest:
            folder.make_latest()
    except MachineryError:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    return log, History(start)


def _reopen(
    folder: RunFolder, start: events.RunStarted, stack: contextlib.ExitStack
) -> tuple[journal.Journal, History]:
    log = stack.enter_context(journal.open_journal(folder.path / journal.FILE))
    history = _history(log)
    require_same_run(history.start, start)
    folder.make_latest()
    log.append(events.RunResumed(strict=start.record.strict, machines=start.record.stack.machines))
    return log, history


def _conclude(log: journal.Journal, end: events.RunEnded) -> Record:
    # On a full disk the reports may still fit where the journal no longer grows.
    with contextlib.suppress(MachineryError):
        log.append(end)
    history = _history(log)
    history.add(end)
    return history.record(consume=True)


def _history(log: journal.Journal) -> History:
    with contextlib.suppress(FileNotFoundError):
        if history := replay(journal.read_events(log.path)):
            return history
    raise MachineryError(f"{log.path} was removed or emptied while the run went on.")
