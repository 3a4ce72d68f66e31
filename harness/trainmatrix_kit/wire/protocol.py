"""The messages between the host and a worker: one JSON object a line, over the worker's standard streams.

The host sends `Start` once, waits for `Ready`, and then sends any number of `Run`s, which run side by side. Each is
answered by its `CheckReport`s, `File`s and `Output`s and exactly one `Done`. Closing the worker's input ends it and all
under it. Nothing passes through a shared file system, so the worker may be in a container or on another machine.

A cell that spans nodes is sent to a worker on each, as a `Run` with a `Part`. Each answers `Waiting`, and once all
have, the host sends them `Go`. The first node reports the checks. Every node sends its own ranks' files, and a `Done`.
"""

import signal
from typing import Any, Literal, TypedDict


class _StartDetails(TypedDict, total=False):
    spans: bool  # whether its cells span nodes, so that their ranks must not be kept to loopback


class Start(_StartDetails):
    kind: Literal["start"]
    preload: list[str]
    frameworks: list[str]  # modules; if one is not installed, nothing is preloaded
    overrides: list[str]  # the distributions that --with installed
    # Seconds for the imports. Past them the worker prints its stack to standard error and exits with IMPORT_TIMED_OUT.
    timeout: float


IMPORT_TIMED_OUT = 124


class Skip(TypedDict):
    checks: list[str]  # globs
    reason: str
    incomplete: bool  # whether they are skipped for a missing package


class Frameworks(TypedDict):
    """Modules without which these checks, or with no checks the whole cell, are skipped."""

    modules: list[str]
    checks: list[str]
    reason: str | None


class Script(TypedDict):
    """A user's own script, which the kit's checks run in place of a suite's tests."""

    words: list[str]  # with their placeholders
    known: list[str]  # the values of all its cells, which a placeholder may name
    steps: int
    timeout: float


# The variables that hold a cell's `Script`, and the interpreter that runs it if that is not the worker's.
SCRIPT, SCRIPT_PYTHON = "TRAINMATRIX_PROBED", "TRAINMATRIX_SCRIPT_PYTHON"


class Part(TypedDict):
    """One node's share of a cell."""

    node: int  # from 0
    nodes: int
    token: str  # 32 characters, by which the cell's supervisors know each other
    shared: str | None  # a folder to make for this cell, where all its nodes see it


class Waiting(TypedDict):
    kind: Literal["waiting"]
    ticket: int
    port: int  # on which the first node listens for the others


class Go(TypedDict):
    kind: Literal["go"]
    ticket: int
    names: list[str]  # of all its nodes
    address: str  # of the first
    port: int


class Cancel(TypedDict):
    """Ends a part, which then sends its files and its `Done`."""

    kind: Literal["cancel"]
    ticket: int
    reason: str


class _RunDetails(TypedDict, total=False):
    part: Part | None
    script: Script | None
    pytest_args: list[str]
    tests: list[str]  # paths, in place of the whole folder


class Run(_RunDetails):
    kind: Literal["run"]
    ticket: int
    cell: dict[str, Any]  # the fields of its CellName
    accelerator: str
    launch: Literal["ranks", "single"]
    command: list[str] | None
    env: dict[str, str]
    gpus: list[str]  # UUIDs, which become the cell's CUDA_VISIBLE_DEVICES
    seed: int
    thorough: bool
    leading_devices: int
    timeout: float
    keyword: str | None
    own_settings: bool  # whether the suite's folder has settings for pytest to find
    skips: list[Skip]
    frameworks: list[Frameworks]
    excusable: list[str]  # globs of the checks that a known issue may explain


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
    # Any of "measure", "losses", "evidence", "profile", "tracked", "speed" and "fingerprint", as in results.json,
    # "shims", "remarks" and "packages", which are lists of strings, INCONCLUSIVE, OF_ALL_RANKS, STATUS,
    # "incomplete", true for a module that skipped whole and for a test that skipped for a missing package, and
    # "teardown", true if it was a fixture's teardown that failed.
    notes: dict[str, Any]


#: The units of a check's "speed". Only in "GB/s" is more better.
Unit = Literal["s", "GB/s", "MiB"]
UNITS: tuple[Unit, ...] = ("s", "GB/s", "MiB")

#: The note of a check that skipped because it could not be judged. Its cell has then neither passed nor failed.
INCONCLUSIVE = "inconclusive"
#: The note of a check that one process makes for all ranks, so that its failure is not that of rank 0.
OF_ALL_RANKS = "of all ranks"
#: The note of a check whose script "crashed" or "timed-out", which becomes the outcome of its cell.
STATUS = "status"

# A check's second and later failures are parts of it: one of these, or the label of a subtest in square brackets.
TEARDOWN, SESSION_TEARDOWN, UNFINISHED = "(teardown)", "(session teardown)", "(unfinished)"

#: Under this name a check's evidence lists the traits that it left out, each as "NAME: REASON".
NOT_TRIED = "traits not tried"

# "provisional": one rank's failure, sent at once so that an interruption cannot lose it; the whole check follows.
# "rerun": one rank's failure, after which a pytest plugin ran the test again.
Stage = Literal["ended", "provisional", "rerun"]


class _CheckDetails(TypedDict, total=False):
    part: str
    stage: Stage


class CheckReport(_CheckDetails):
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


class Output(TypedDict):
    """What a cell is doing. It is sent every few seconds, even by a silent cell, and is no part of the record."""

    kind: Literal["output"]
    ticket: int
    line: str  # the latest, or empty if it has printed none since the last message
    check: str | None  # empty between checks; None from a node other than the first, which does not know
    program: str  # what works for a silent cell besides Python, such as a compiler; or empty


class Mark(TypedDict):
    """A test, and the patterns of each of its `cells` marks."""

    test: str
    patterns: list[list[str]]


class _Observations(TypedDict, total=False):
    marks: list[Mark]
    notes: list[str]
    phases: dict[str, float]  # as in results.json
    packages: list[str]  # the distributions that its ranks imported
    imported: dict[str, bool]  # for each of `Start.overrides` that has modules, whether a rank imported one


class Done(_Observations):
    kind: Literal["done"]
    ticket: int
    # "deselected": tests were collected, but the keyword or their `cells` marks left none for this cell; or its
    # framework is not installed.
    status: Literal["finished", "deselected", "crashed", "timed-out"]
    reason: str
    stacks: dict[str, str]  # by rank
    exit_codes: list[int]  # by rank, for a `command`


AboutCell = CheckReport | File | Output | Waiting | Done

# For `trainmatrix scan`, two keys of a check's evidence. The first is there if the check judged a result to be wrong,
# and did not merely raise. Under the second, each rank has its "kind" of device, a hash of the "bits" that it trained,
# and the "seconds" of its fastest step.
WRONG_RESULTS, DEVICES = "wrong results", "devices by rank"
# The speed by which it judges a link.
LINK_SPEED = "all-reduce bus bandwidth"

# For `trainmatrix repro`: with this variable, a check lists the jobs that it trained under this key of its evidence.
JOBS_VARIABLE, JOBS = "TRAINMATRIX_LIST_JOBS", "settings of its jobs"

# For `trainmatrix selftest`: the variable that names a cell's fault, and two keys of its checks' evidence.
FAULT_VARIABLE = "TRAINMATRIX_FAULT"
FAULT_FIRED = "the planted fault took effect"
FAULT_ASSERTED = "failed by the check's own assertion"


def describe_exit(code: int) -> str:
    """Completes the sentence "The process ...". A negative code is the signal that killed it."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
