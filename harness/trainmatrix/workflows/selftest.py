"""Plans a run in which the suites' known faults are planted, and judges whether the checks caught them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated

from trainmatrix.base.errors import UsageError
from trainmatrix.base.text import suggest
from trainmatrix.config.rules import Pattern
from trainmatrix.config.suites import Suite
from trainmatrix.config.tables import Several, Table, Text, must, read_toml
from trainmatrix.planning.plan import Plan, PlannedCell
from trainmatrix.results.record import CellResult, Check, Outcome, Record
from trainmatrix_kit.wire.names import FAULT
from trainmatrix_kit.wire.protocol import FAULT_ASSERTED, FAULT_FIRED, FAULT_VARIABLE

FILE = "faults.toml"


class Fault(Table):
    """A table of faults.toml."""

    description: Text = ""
    cells: Annotated[Several[Pattern], must(len, "is missing.")]
    # The checks that should catch it, which are the only ones run unless all are asked for.
    checks: Annotated[Several[Text], must(len, "is missing.")]
    # Whether those checks need what `--thorough` adds.
    thorough: bool = False


@dataclass(frozen=True)
class Planting:
    name: str
    fault: Fault
    # The cell with the fault's name on its `fault` axis.
    planned: PlannedCell

    @property
    def control(self) -> str:
        """The name of the same cell with no fault."""
        return self.planned.cell.with_axis(FAULT, None).id


class Result(StrEnum):
    CAUGHT = "caught"
    MISSED = "got through"
    NO_EFFECT = "never took effect"
    UNPROVEN = "proves nothing"


@dataclass(frozen=True)
class Detection:
    planting: Planting
    result: Result
    catchers: tuple[str, ...] = ()
    message: str = ""


def read_faults(suite: Suite) -> dict[str, Fault]:
    path = suite.directory / FILE
    if not path.is_file():
        return {}
    faults, cells = {}, [cell for nodes in (1, 2, 4, 8) for cell in suite.cells(nodes)]
    for name, values in read_toml(path).items():
        if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
            raise UsageError(f"{path}: {name!r} cannot name a fault. Use small letters, digits and dashes.")
        faults[name] = Fault.read(values, path, name)
        if idle := [pattern.text for pattern in faults[name].cells if not any(map(pattern.matches, cells))]:
            raise UsageError(f"{path}: {name}.cells has {idle[0]!r}, which matches no cell of the suite.")
    return faults


def choose(plan: Plan, names: Sequence[str], *, all_checks: bool) -> list[Planting]:
    """Each fault in each of its cells that the plan holds, whether or not this machine can run it."""
    faults = [(suite.name, *named) for suite in plan.suites.values() for named in read_faults(suite).items()]
    known = [name for _, name, _ in faults]
    for name in names:
        if known and name not in known:
            raise UsageError(f"There is no fault {name!r}. {suggest(name, known)}")
    plantings = [
        Planting(name, fault, _planted(planned, name, fault, all_checks))
        for suite, name, fault in faults
        if not names or name in names
        for planned in plan.cells
        if planned.cell.suite == suite and any(pattern.matches(planned.cell) for pattern in fault.cells)
    ]
    if not plantings:
        raise UsageError(f"No fault is planted in these cells. A suite lists its faults in {FILE}; some need --nodes.")
    return plantings


def left_out(plantings: Sequence[Planting]) -> dict[str, list[str]]:
    """The faults for which this machine can run no cell, each as SUITE/NAME, by the reason for that."""
    planted = {(one.planned.cell.suite, one.name) for one in plantings if one.planned.runs}
    # Two suites may each have a fault of one name.
    reasons = {(one.planned.cell.suite, one.name): one.planned.reason for one in plantings}
    names: dict[str, list[str]] = {}
    for (suite, name), reason in reasons.items():
        if (suite, name) not in planted:
            names.setdefault(reason, []).append(f"{suite}/{name}")
    return names


def _planted(planned: PlannedCell, name: str, fault: Fault, all_checks: bool) -> PlannedCell:
    keyword = None if all_checks else " or ".join(fault.checks)
    env = {**planned.env, FAULT_VARIABLE: name}
    cell = planned.cell.with_axis(FAULT, name)
    return replace(planned, cell=cell, env=env, keyword=keyword, known_issues=(), leads=True, thorough=fault.thorough)


def with_controls(plan: Plan, plantings: Sequence[Planting]) -> Plan:
    """The plantings, and each of their cells once with no fault: a check that fails anyway has caught nothing."""
    keywords: dict[str, set[str | None]] = {}
    for planting in plantings:
        keywords.setdefault(planting.control, set()).add(planting.planned.keyword)
    healthy = plan.only(lambda planned: planned.id in keywords)
    thorough = {planting.control for planting in plantings if planting.fault.thorough}
    controls = [
        replace(
            planned,
            keyword=" or ".join(sorted(filter(None, keywords[planned.id]))) or None,
            leads=True,
            thorough=planned.id in thorough,
        )
        for planned in healthy.cells
    ]
    return replace(healthy, cells=(*controls, *(planting.planned for planting in plantings)))


def judge(plantings: Sequence[Planting], record: Record) -> Iterator[Detection]:
    results = {cell.id: cell for cell in record.cells}
    for planting in plantings:
        yield _judge(planting, results[planting.planned.id], results[planting.control])


def _judge(planting: Planting, faulty: CellResult, control: CellResult) -> Detection:
    if faulty.outcome not in (Outcome.PASSED, Outcome.FAILED):
        return Detection(planting, Result.UNPROVEN, message=f"{faulty.outcome}: {faulty.reason}")
    if not any(_noted(check, FAULT_FIRED) for check in faulty.checks):
        return Detection(planting, Result.NO_EFFECT, message=faulty.reason)
    if faulty.outcome == Outcome.PASSED:
        return Detection(planting, Result.MISSED)
    passing = {check.name for check in control.checks if check.outcome == "passed"}
    asserted = [check for check in faulty.checks if check.outcome == "failed" and _noted(check, FAULT_ASSERTED)]
    if catchers := [check for check in asserted if check.name in passing]:
        return Detection(planting, Result.CAUGHT, tuple(check.name for check in catchers), catchers[0].message)
    if asserted:
        return Detection(planting, Result.UNPROVEN, message=f"the cell does not pass without it: {control.reason}")
    return Detection(planting, Result.UNPROVEN, message=f"it raised an error, and no check judged it: {faulty.reason}")


def _noted(check: Check, key: str) -> bool:
    value = check.evidence.get(key)
    return any(value.values()) if isinstance(value, dict) else bool(value)
