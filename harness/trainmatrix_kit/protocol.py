"""What the host and a worker say to each other: one JSON object a line, over the worker's standard streams.

The host sends `Start` once, waits for `Ready`, and then sends any number of `Run`s, which run side by side. Each is
answered by its `CheckEnded`s and `File`s and exactly one `Done`. Closing the worker's input ends it and everything
under it. Nothing passes through a shared file system, so the worker may be in a container or on another machine.
"""

from typing import Any, Literal, TypedDict


class Start(TypedDict):
    kind: Literal["start"]
    preload: list[str]
    # Seconds for the imports. Past them the worker prints its stack to standard error and exits with IMPORT_TIMED_OUT.
    timeout: float


IMPORT_TIMED_OUT = 124


class Skip(TypedDict):
    checks: list[str]  # globs
    reason: str


class Run(TypedDict):
    kind: Literal["run"]
    ticket: int
    cell: str
    accelerator: str
    launch: Literal["ranks", "single"]
    command: list[str] | None
    env: dict[str, str]
    gpus: list[str]  # UUIDs, which become the cell's CUDA_VISIBLE_DEVICES
    seed: int
    timeout: float
    keyword: str | None
    skips: list[Skip]


class Ready(TypedDict):
    kind: Literal["ready"]
    python: str
    packages: dict[str, str]
    cold: str | None  # why ranks cannot be forked, if they cannot


class RankReport(TypedDict):
    rank: int
    # "stopped": still inside the check when the cell's ranks were ended, because another failed or time ran out.
    outcome: Literal["passed", "failed", "error", "skipped", "stopped"]
    message: str
    details: str
    seconds: float
    # Any of "measure", "losses" and "evidence", shaped as in results.json, and "shims", a list of strings.
    notes: dict[str, Any]


class CheckEnded(TypedDict):
    kind: Literal["check"]
    ticket: int
    name: str
    reports: list[RankReport]  # one for each rank, in the order in which they ended, so a cause precedes its effects


class File(TypedDict):
    """`rank-N.log`, capped to its head and tail, or `rank-N.xml`: raw JUnit, the only result of a `command`.

    Ranks that are started again after a failed check write `rank-N.2.xml`, and so on.
    """

    kind: Literal["file"]
    ticket: int
    name: str
    base64: str


class Done(TypedDict):
    kind: Literal["done"]
    ticket: int
    # "deselected": tests were collected, but the keyword or their `cells` marks left none for this cell.
    status: Literal["finished", "deselected", "crashed", "timed-out"]
    reason: str
    stacks: dict[str, str]  # by rank
    exit_codes: list[int]  # by rank, for a `command`


# For `trainmatrix selftest`: the variable that names a cell's fault, and two keys of its checks' evidence.
FAULT_VARIABLE = "TRAINMATRIX_FAULT"
FAULT_FIRED = "the planted fault took effect"
FAULT_ASSERTED = "failed by the check's own assertion"
