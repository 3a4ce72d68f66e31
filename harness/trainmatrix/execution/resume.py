"""Going on from the latest run: --resume finishes it, and --failed repeats what went wrong in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from trainmatrix.base.errors import UsageError
from trainmatrix.base.secrets import MASK
from trainmatrix.config.settings import OPTIONS
from trainmatrix.planning.plan import Plan
from trainmatrix.results import events, journal
from trainmatrix.results.record import WENT_WRONG, Machine, Outcome, SuiteStack
from trainmatrix.results.replay import History, replay
from trainmatrix.results.store import LATEST


@dataclass(frozen=True)
class Earlier:
    folder: Path
    history: History

    def settings(self) -> dict[str, Any]:
        """The earlier run's settings, without the secrets, which were never stored."""
        stored: dict[str, Any] = dict(self.history.start.settings)
        stored["env"] = {name: value for name, value in stored["env"].items() if MASK not in value}
        if not stored["with"] or any(MASK in requirement for requirement in stored["with"]):
            del stored["with"]
        if MASK in str(stored.get("stack")):
            del stored["stack"]  # The settings file has it whole.
        return stored

    def require_secrets(self, env: Sequence[str], overrides: Sequence[str], script: Sequence[str] = ()) -> None:
        record = self.history.start.record
        missing = [f"--env {name}=..." for name in record.env if name not in env]
        if not overrides:
            missing += [f"--with {requirement}" for requirement in record.overrides]
        if any(MASK in word for word in script):
            missing.append("--script '...'")
        if missing:
            raise UsageError(f"The latest run had secrets, which are never stored. Give again: {' '.join(missing)}")

    def its_cells(self, plan: Plan) -> Plan:
        """A run that --failed began holds only a part of the plan that its settings give."""
        if not self.history.start.partial:
            return plan
        own = {cell.id for cell in self.history.start.cells}
        return plan.only(lambda planned: planned.id in own)

    def failed_cells(self, plan: Plan) -> Plan:
        wrong = {*WENT_WRONG, Outcome.NOT_RUN}
        failed = {cell.id for cell in self.history.record().cells if cell.outcome in wrong}
        return plan.only(lambda planned: planned.id in failed)


def latest_run(results: Path) -> Earlier:
    """A scan is passed over, since one is often made between a run that lost nodes and its --resume."""
    latest = (results / LATEST).resolve()
    older = sorted(
        (file.parent for file in results.glob(f"*/{journal.FILE}") if file.parent.name < latest.name), reverse=True
    )
    for folder in (latest, *older):
        if not (earlier := _read(folder, results)).history.header.scan:
            return earlier
    raise UsageError(f"The latest run, in {latest}, is a scan, which cannot be gone on from. Start a new one.")


def _read(folder: Path, results: Path) -> Earlier:
    if journal.is_live(folder):
        raise UsageError(f"The run in {folder} is still going. Wait for it, or stop it first.")
    try:
        history = replay(journal.read_events(folder / journal.FILE))
    except OSError as error:
        raise UsageError(f"There is no run to go on from in {results}: {error.filename}: {error.strerror}.") from error
    if history is None:
        raise UsageError(f"The run in {folder} ended before it had recorded its plan. Start a new one.")
    return Earlier(folder, history)


def require_same_run(before: events.RunStarted, now: events.RunStarted) -> None:
    for key, option in OPTIONS.values():
        if option.fixed and ((old := before.settings.get(key)) or None) != ((new := now.settings.get(key)) or None):
            _refuse(f"{option.flag} was {_shown(old)} and is now {_shown(new)}")
    for name, stack in before.record.stack.suites.items():
        if name in now.record.stack.suites and now.record.stack.suites[name].sources != stack.sources:
            _refuse(f"the suite {name}, or trainmatrix's own checks, changed since it began")
    old_cells, new_cells = ({(cell.id, cell.outcome) for cell in run.cells} for run in (before, now))
    if changed := sorted(cell for cell, _ in old_cells ^ new_cells):
        _refuse(f"its plan has changed, at {changed[0]}")
    if before.record.version != now.record.version:
        _refuse(f"it was begun by trainmatrix {before.record.version}")
    if (old := _hardware(before.record.stack.machines)) != (new := _hardware(now.record.stack.machines)):
        _refuse(f"it ran on {old}, and this is {new}")


def require_same_stack(suite: str, before: SuiteStack, now: SuiteStack) -> None:
    old, new = (
        {**stack.packages, "Python": stack.python, "environment": stack.environment, "image": stack.image_digest}
        for stack in (before, now)
    )
    for name in {**old, **new}:
        if (was := old.get(name)) != (has := new.get(name)):
            _refuse(f"the stack of {suite} has changed: {name} was {_shown(was)} and is now {_shown(has)}")


def _shown(value: object) -> str:
    return "absent" if value in (None, [], {}) else str(value)


def _hardware(machines: Sequence[Machine]) -> str:
    kinds = {f"{gpu.name} with driver {machine.driver}" for machine in machines for gpu in machine.gpus}
    return ", ".join(sorted(kinds)) or "no GPU"


def _refuse(why: str) -> NoReturn:
    raise UsageError(f"Cannot resume the latest run: {why}. Results of the two would not belong together; start anew.")
