"""What happens in a run. The journal stores these, and the terminal follows them."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue, TypeAdapter
from pydantic.dataclasses import dataclass

from trainmatrix.results.record import Attempt, Check, Machine, Outcome, Record, Scan, Speed, SuiteStack, Suspect
from trainmatrix_kit.wire.names import CellName


class _Event(BaseModel):
    # Seconds into the run, counting on from where a resumed run had stopped.
    at: float = 0.0


# A run holds one for each cell, and a model would take ten times the memory.
@dataclass(frozen=True, kw_only=True, slots=True)
class Planned:
    id: str
    outcome: Outcome | None = None  # of a cell that will not run
    reason: str = ""
    again: str | None = None

    @property
    def build(self) -> str:
        name = CellName.parse(self.id)
        return name.build if name else self.id


class RunStarted(_Event):
    kind: Literal["run-started"] = "run-started"
    record: Record  # without cells
    settings: dict[str, JsonValue]  # as a settings file would give them, with secrets masked
    cells: list[Planned]
    partial: bool = False  # whether the settings select more cells than these


class RunResumed(_Event):
    kind: Literal["run-resumed"] = "run-resumed"
    strict: bool
    machines: list[Machine] = []  # a new allocation has other nodes


class SuiteReady(_Event):
    kind: Literal["suite-ready"] = "suite-ready"
    suite: str  # with its stack, as in `CellName.build`
    stack: SuiteStack
    displaced: list[str] = []  # what --with was given, and a later --with of the same package replaced
    notes: list[str] = []


class SuiteFailed(_Event):
    kind: Literal["suite-failed"] = "suite-failed"
    suite: str  # with its stack, as in `CellName.build`
    reason: str
    skipped: bool = False  # it cannot be installed on this platform at all


class CellStarted(_Event):
    kind: Literal["cell-started"] = "cell-started"
    cell: str


class CheckEnded(_Event):
    kind: Literal["check-ended"] = "check-ended"
    cell: str
    check: Check


class FailureSeen(_Event):
    """One rank's failure in a check that has not ended. The check's end replaces it, unless it was run again."""

    kind: Literal["failure-seen"] = "failure-seen"
    cell: str
    check: Check
    rerun: bool = False


class AttemptEnded(_Event):
    kind: Literal["attempt-ended"] = "attempt-ended"
    cell: str
    attempt: Attempt  # its checks are the cell's CheckEnded events since CellStarted
    final: bool
    imported: dict[str, bool] = {}  # for each --with that could be watched, whether a rank imported it
    packages: list[str] = []  # those that its ranks imported, and no earlier cell of its build did


class Timed(_Event):
    """A launch that was made only to time a cell has ended well."""

    kind: Literal["timed"] = "timed"
    cell: str
    speed: dict[str, Speed]


class RoundPlanned(_Event):
    """What a scan knows so far, and the cells that it adds to the plan."""

    kind: Literal["round-planned"] = "round-planned"
    scan: Scan
    suspects: list[Suspect]
    cells: list[Planned] = []


class RunEnded(_Event):
    kind: Literal["run-ended"] = "run-ended"
    interrupted: bool = False
    problem: str | None = None


CellEvent = CellStarted | CheckEnded | FailureSeen | AttemptEnded
Event = RunStarted | RunResumed | SuiteReady | SuiteFailed | CellEvent | Timed | RoundPlanned | RunEnded
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
