"""What happens in a run. The journal stores these, and the terminal follows them."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue, TypeAdapter

from trainmatrix.record import Attempt, Check, Outcome, Record, SuiteStack


class _Event(BaseModel):
    # Seconds into the run, over all its sittings.
    at: float = 0.0


class Planned(BaseModel):
    id: str
    outcome: Outcome | None = None  # of a cell that will not run
    reason: str = ""
    again: str | None = None


class RunStarted(_Event):
    kind: Literal["run-started"] = "run-started"
    record: Record  # without cells
    settings: dict[str, JsonValue]  # as a settings file would give them, with secrets masked
    cells: list[Planned]
    partial: bool = False  # whether the settings select more cells than these


class RunResumed(_Event):
    kind: Literal["run-resumed"] = "run-resumed"
    strict: bool


class SuiteReady(_Event):
    kind: Literal["suite-ready"] = "suite-ready"
    suite: str
    stack: SuiteStack


class SuiteFailed(_Event):
    kind: Literal["suite-failed"] = "suite-failed"
    suite: str
    reason: str


class CellStarted(_Event):
    kind: Literal["cell-started"] = "cell-started"
    cell: str


class CheckEnded(_Event):
    kind: Literal["check-ended"] = "check-ended"
    cell: str
    check: Check


class AttemptEnded(_Event):
    kind: Literal["attempt-ended"] = "attempt-ended"
    cell: str
    attempt: Attempt  # its checks are the cell's CheckEnded events since CellStarted
    final: bool


class RunEnded(_Event):
    kind: Literal["run-ended"] = "run-ended"
    interrupted: bool = False
    problem: str | None = None


Event = RunStarted | RunResumed | SuiteReady | SuiteFailed | CellStarted | CheckEnded | AttemptEnded | RunEnded
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
