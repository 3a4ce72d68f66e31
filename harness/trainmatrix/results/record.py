"""results.json: the record of a run, from which every report is drawn."""

import base64
import json
from datetime import datetime
from enum import StrEnum
from typing import Literal, Self

from pydantic import BaseModel, Field, JsonValue, model_validator
from pydantic.dataclasses import dataclass

from trainmatrix_kit.wire.fingerprints import ENTRY_BYTES
from trainmatrix_kit.wire.names import CellName
from trainmatrix_kit.wire.protocol import Unit

# Keys that have defaults in the code, and that every results.json is promised to hold.
_ALWAYS = {"Record": ["format"], "CellResult": ["reason", "seconds", "checks"], "Check": ["message", "seconds"]}


class Outcome(StrEnum):
    """How a planned cell ended."""

    PASSED = "passed"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed-out"
    FLAKY = "flaky"
    KNOWN_ISSUE = "known-issue"
    SKIPPED = "skipped"
    UNSUPPORTED = "unsupported"
    NOT_RUN = "not-run"


WENT_WRONG = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMED_OUT})

CheckOutcome = Literal["passed", "failed", "error", "skipped"]
CHECK_WENT_WRONG = ("failed", "error")


class Measure(BaseModel):
    """The error of a check that came closest to its limit, or went furthest past it."""

    what: str
    error: float | None = Field(description="Relative error against the reference; null if it is not finite.")
    limit: float
    plain: float | None = Field(default=None, description="The error of a plain run at the same precision.")


class Losses(BaseModel):
    """Each step's loss. A loss that is not finite is null."""

    seen: list[float | None]
    reference: list[float | None]


class Profile(BaseModel):
    """The worst error of each step, and of each module in one step."""

    steps: list[Measure]
    modules: list[Measure]
    step: int = Field(description="The step that `modules` is of: the first wrong one, or else the worst.")


class Tracked(BaseModel):
    """A number that is compared between runs and stacks."""

    value: float | None = Field(description="Null if it is not finite.")
    tolerance: float = Field(description="By what share of itself it may differ.")


class Speed(BaseModel):
    """A time, a bandwidth or an amount of memory that one launch measured: the worst of its ranks'."""

    value: float = Field(gt=0, allow_inf_nan=False)
    unit: Unit

    @property
    def cost(self) -> float:
        """A number that is larger where the value is worse."""
        return 1 / self.value if self.unit == "GB/s" else self.value


class SpeedChange(BaseModel):
    """One measurement of a cell against the same on the baseline."""

    what: str
    unit: Unit
    before: float = Field(description="The geometric mean of the launches, as is `after`.")
    after: float
    launches: int = Field(description="Of the side that had fewer.")
    ratio: float = Field(description="Above 1 where it became worse: more time, more memory or less bandwidth.")
    interval: tuple[float, float] | None = Field(default=None, description="Of the ratio; null with too few launches.")
    margin: float = Field(description="In percent: how much worse still counts as no slower.")
    verdict: Literal["slower", "no slower", "inconclusive"] = "inconclusive"

    def __str__(self) -> str:
        verdict = self.verdict.replace("slower", "larger") if self.unit == "MiB" else self.verdict
        of = "the memory" if self.unit == "MiB" else "the time"
        spread = "{:.3g} to {:.3g}, ".format(*self.interval) if self.interval else ""
        launches = f"{self.launches} launches" if self.launches > 1 else "one launch"
        values = f"{self.before:.3g} -> {self.after:.3g} {self.unit}"
        return f"{self.what}: {verdict}; {values}, {self.ratio:.3g} times {of} ({spread}{launches} each)"


class Fingerprint(BaseModel):
    """A script's steps, in a size that does not depend on its model."""

    tensors: list[str] = Field(description="At most 512. In a larger model, neighbours share an entry.")
    gradients: list[str] = Field(
        description="For each step, in base64: for each tensor, its size, its tolerance and 16 random projections, "
        "as little-endian float32."
    )
    samples: list[list[float]] = Field(description="For each step, projections of the sum of its samples.")
    start: list[float] = Field(description="Projections of the first weights.")

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if any(len(base64.b64decode(step)) != ENTRY_BYTES * len(self.tensors) for step in self.gradients):
            raise ValueError("a step of the fingerprint does not have an entry for each tensor")
        return self


class Check(BaseModel):
    """One test of a cell, over all its ranks."""

    name: str
    outcome: CheckOutcome
    message: str = ""
    seconds: float = 0.0
    details: str = Field(default="", description="The traceback, or what the test printed.")
    ranks: list[int] = Field(default=[], description="The ranks on which it went wrong, the cause first.")
    known_issue: str | None = Field(
        default=None, description="The known issue that explains this failure, with its link."
    )
    measure: Measure | None = None
    losses: Losses | None = None
    evidence: dict[str, JsonValue] = {}
    profile: Profile | None = None
    tracked: dict[str, Tracked] = {}
    speed: dict[str, Speed] = {}
    fingerprint: Fingerprint | None = None
    inconclusive: bool = Field(
        default=False, description="It skipped because two runs could not be compared, so its cell has not passed."
    )
    classname: str = Field(default="", description="The class or file of a test that was read from JUnit.")
    part_of: str = Field(
        default="", description="The check that had already failed, if this is a later subtest or a teardown of it."
    )


# Every cell has one, and a model would take ten times the memory.
@dataclass(frozen=True, kw_only=True, slots=True)
class Phases:
    """The seconds that a cell spent on having new ranks: each the slowest rank's, and null if it was not seen."""

    starts: int = Field(description="How often ranks were started, as after a failed check. The times are sums.")
    start: float = Field(description="From starting the ranks until their first check.")
    cuda: float | None = Field(default=None, description="Starting CUDA and choosing a device. Part of a check's time.")
    process_group: float | None = Field(
        default=None,
        description="Forming torch's process groups, each with the call of its first collective. "
        "Part of the checks' time.",
    )
    shutdown: float | None = Field(default=None, description="From the last check until the ranks had exited.")


class Attempt(BaseModel):
    """One execution of a cell."""

    outcome: Outcome
    reason: str = Field(default="", description="Why, unless it passed.")
    seconds: float = 0.0
    phases: Phases | None = None
    checks: list[Check] = []
    stacks: dict[str, str] = Field(default={}, description="Where each rank was when it was stopped, by rank.")
    logs: dict[str, str] = Field(default={}, description="Each rank's log file, relative to the run's folder, by rank.")
    gpus: list[str] = Field(default=[], description="The UUIDs of the GPUs that it leased.")
    node: str | None = Field(default=None, description="The machine that ran it, or its first ranks.")
    nodes: list[str] = Field(default=[], description="All its machines in the order of their ranks, if it had several.")
    shims: list[str] = Field(default=[], description="Workarounds without which it would not run on CPU.")
    skipped_modules: list[str] = Field(
        default=[],
        description="The checks that stand for a test module skipped whole, or that skipped for a missing package.",
    )
    notes: list[str] = Field(
        default=[], description="Things to act on that fail nothing, such as a known issue that is gone."
    )


class CellResult(Attempt):
    """A planned cell: its last attempt, and those before it."""

    id: str = Field(
        description="suite/strategy/precision/devices, then +axis=value for each further axis; "
        "any name for a suite merged from another tool."
    )
    axes: dict[str, str] = Field(default={}, description="The further axes that its id names.")
    again: str | None = Field(
        default=None, description="The command that repeats the cell; `-k CHECK` may be appended."
    )
    earlier: list[Attempt] = []
    timings: list[dict[str, Speed]] = Field(default=[], description="What each launch of --launches measured.")
    speed: list[SpeedChange] = Field(default=[], description="Against the same cell on the baseline's stack.")

    @property
    def name(self) -> CellName | None:
        """None for a suite that was merged from another tool."""
        return CellName.parse(self.id)

    @model_validator(mode="after")
    def _fill_axes(self) -> Self:
        """Earlier releases and JUnit files store only the id."""
        self.axes = name.axes if (name := self.name) else {}
        return self


class GpuRecord(BaseModel):
    uuid: str
    name: str
    capability: str = Field(description="Compute capability, such as 8.0.")
    memory_mib: int


class Machine(BaseModel):
    """A machine that ran cells."""

    name: str
    platform: str = ""
    cores: int = 0
    driver: str | None = None
    cuda: str | None = Field(default=None, description="The newest CUDA that the driver supports.")
    gpus: list[GpuRecord] = []


class SuiteStack(BaseModel):
    """What the cells of one suite ran on, with one stack."""

    environment: str = Field(
        default="",
        description="The image's tag or the environment's name, which is a hash of its inputs; "
        "or the user's own image or interpreter.",
    )
    image_digest: str | None = None
    interpreter: str | None = Field(default=None, description="The Python that was taken in an image of the user's.")
    base_image: str | None = Field(default=None, description="What an image of trainmatrix's own was built on.")
    python: str = ""
    cuda: str | None = None
    nccl: str | None = None
    packages: dict[str, str] = {}
    frameworks: list[str] = Field(default=[], description="The modules that the suite says it tests.")
    added: dict[str, str] = Field(
        default={}, description="Those of `packages` that were added to the user's own stack, or replaced one of it."
    )
    imported: list[str] = Field(default=[], description="Those of `packages` that a rank was seen to import.")
    sources: str = Field(default="", description="A hash of the suite's files and the kit's.")

    @property
    def own_image(self) -> str | None:
        """The id of a user's image. Ours get another id on each machine that builds them."""
        return self.image_digest if self.interpreter else None


class StackRecord(BaseModel):
    machines: list[Machine] = []
    suites: dict[str, SuiteStack] = Field(
        default={}, description="By suite, with +stack=NAME after it for a named stack."
    )


class Shard(BaseModel):
    index: int = Field(description="From 1 to count.")
    count: int
    plan: str = Field(description="A hash of the whole plan's cell names, the same in all its shards.")
    cells: list[str] = Field(
        default=[], description="The whole plan's cell names, so that a lost shard's cells can be named."
    )


class Suspect(BaseModel):
    """What a scan found wrong: one node, or the link between two."""

    nodes: list[str]
    why: str
    devices: list[str] = Field(default=[], description="The node's GPUs that are at fault, where those are known.")

    def __str__(self) -> str:
        return f"{' and '.join(self.nodes) if len(self.nodes) < 3 else ', '.join(self.nodes)}: {self.why}"


class Link(BaseModel):
    """Two nodes that a scan ran together."""

    nodes: tuple[str, str]
    result: Literal["passed", "slow", "wrong", "hung"] = Field(description="The worst of its rounds.")
    bandwidth: float | None = Field(description="The best bus bandwidth of an all-reduce, in GB/s.")
    cells: list[str]


class Scan(BaseModel):
    """What a scan covered. What it blames is the record's `suspects`."""

    nodes: list[str]
    rounds: int = 0
    links: list[Link] = []
    undecided: list[Suspect] = Field(default=[], description="What could be neither blamed nor cleared.")
    speed_unjudged: list[str] = Field(
        default=[], description="The nodes whose links had no like link to be held against."
    )
    notes: list[str] = []


class Record(BaseModel):
    """A run of trainmatrix, or several merged."""

    format: Literal[1] = 1
    runtime: str = Field(description="Several are joined by +.")
    accelerator: str
    run: str = ""
    version: str = Field(default="", description="The version of trainmatrix that wrote it.")
    started: datetime | None = None
    seconds: float = 0.0
    seed: int = 0
    keyword: str | None = Field(default=None, description="What -k was given.")
    strict: bool = False
    interrupted: bool = False
    shard: Shard | None = None
    baseline: str | None = Field(default=None, description="The stack that the run's other stacks are held against.")
    baselines: dict[str, str] = Field(
        default={}, description="In place of `baseline`, for suites with stacks of their own."
    )
    own_stack: dict[str, str] = Field(default={}, description="What --image, --python and --requirements were given.")
    overrides: list[str] = Field(default=[], description="What --with was given.")
    env: dict[str, str] = Field(default={}, description="What --env was given, with secrets masked.")
    problems: list[str] = Field(
        default=[], description="Failures of the machinery, such as a build or a missing shard."
    )
    stopped_by: str | None = Field(default=None, description="The problem that ended the run early, if one did.")
    notes: list[str] = Field(default=[], description="What a reader should know and that fails nothing.")
    max_slowdown: float | None = Field(default=None, description="What --max-slowdown was given, in percent.")
    suspects: list[Suspect] = []
    scan: Scan | None = None
    stack: StackRecord = StackRecord()
    cells: list[CellResult]

    def baseline_of(self, suite: str) -> str | None:
        return self.baselines.get(suite, self.baseline)

    def strict_failures(self) -> list[CellResult]:
        """The cells that --strict objects to; none in a run without it."""
        lax = (Outcome.SKIPPED, Outcome.FLAKY)
        return [cell for cell in self.cells if cell.outcome in lax or cell.skipped_modules] if self.strict else []

    def exit_code(self) -> int:
        """A cell that went wrong outranks a failure of the machinery: CI may well retry a 3, and must not lose a 1."""
        outcomes = {cell.outcome for cell in self.cells}
        if self.interrupted:
            return 130
        if outcomes & WENT_WRONG or self.suspects:
            return 1
        if self.problems or Outcome.NOT_RUN in outcomes or (self.scan and self.scan.undecided):
            return 3
        if self.strict_failures():
            return 1
        return 0 if outcomes & {Outcome.PASSED, Outcome.FLAKY} else 3


def json_schema() -> str:
    schema = Record.model_json_schema()
    for name, keys in _ALWAYS.items():
        (schema if name == "Record" else schema["$defs"][name])["required"] += keys
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "trainmatrix results.json"}
    # The header's keys come first, and its title replaces pydantic's.
    return json.dumps(header | schema | header, indent=2) + "\n"
