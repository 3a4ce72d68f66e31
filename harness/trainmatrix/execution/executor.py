"""The interface between a run, which judges and records cells, and an executor, which places and starts them."""

import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from typing import Literal, Protocol

from trainmatrix.config.pytest_settings import settings_file
from trainmatrix.config.scripts import known_values
from trainmatrix.config.settings import Settings
from trainmatrix.config.suites import Suite
from trainmatrix.planning.hardware import Hardware
from trainmatrix.planning.plan import Build, Plan, PlannedCell
from trainmatrix.results.record import GpuRecord, Machine, SuiteStack
from trainmatrix.stacks.needs import Overrides
from trainmatrix_kit.wire import protocol
from trainmatrix_kit.wire.names import FAULT


@dataclass(frozen=True, kw_only=True, slots=True)
class Assignment:
    """One attempt at a cell. Its ticket is unique in the run."""

    ticket: int
    planned: PlannedCell
    expected_seconds: float = 0.0
    # The UUIDs of its GPUs, where a cluster has already chosen them.
    gpus: tuple[str, ...] = ()
    # Set for one node's share of a cell that spans several.
    part: protocol.Part | None = None
    # Whether it gets a worker of its own, as with --isolate.
    alone: bool = False

    @property
    def build(self) -> str:
        return self.planned.cell.build


def describe_machine(hardware: Hardware) -> Machine:
    gpus = [
        GpuRecord(uuid=gpu.uuid, name=gpu.name, capability=f"{gpu.capability:.1f}", memory_mib=gpu.memory_mib)
        for gpu in hardware.gpus
    ]
    return Machine(
        name=platform.node(),
        platform=platform.platform(),
        cores=hardware.cores,
        driver=hardware.driver,
        cuda=hardware.cuda,
        gpus=gpus,
    )


def script_of(suite: Suite, settings: Settings, timeout: float) -> protocol.Script | None:
    if not suite.script:
        return None
    known = known_values(suite, settings)
    return protocol.Script(words=list(suite.script), known=known, steps=settings.steps or suite.steps, timeout=timeout)


def _may_lack_frameworks(build: Build, settings: Settings) -> bool:
    """Whether its packages are the user's own. Where a lock was installed, a framework that is absent is a fault."""
    return not settings.installs or build.stack.brings_packages


def start_request(
    build: Build, settings: Settings, overrides: Overrides, seconds: float, *, spans: bool = False
) -> protocol.Start:
    return protocol.Start(
        kind="start",
        preload=list(build.suite.preload),
        frameworks=list(build.suite.frameworks) if _may_lack_frameworks(build, settings) else [],
        overrides=list(overrides.packages),
        timeout=seconds,
        spans=spans,
    )


def run_request(assignment: Assignment, plan: Plan, settings: Settings, gpus: Sequence[str]) -> protocol.Run:
    planned, suite = assignment.planned, plan.builds[assignment.build].suite
    rules = [rule for rule in suite.rules if rule.frameworks and rule.holds(planned.cell, plan.hardware.accelerator)]
    frameworks = [protocol.Frameworks(modules=list(suite.frameworks), checks=[], reason=None)]
    frameworks += [
        protocol.Frameworks(modules=list(rule.frameworks), checks=list(rule.checks), reason=rule.reason)
        for rule in rules
    ]
    given = plan.builds[assignment.build].env_on(plan.hardware.accelerator)
    # The runtime has put the environment and the kit in front of these two, which setting them again would undo.
    given = {name: value for name, value in given.items() if name not in ("PATH", "PYTHONPATH")}
    return protocol.Run(
        kind="run",
        ticket=assignment.ticket,
        part=assignment.part,
        # A test must not see the fault in its cell's name, or it could fail for the name alone and count as a catch.
        cell=asdict(planned.cell.with_axis(FAULT, None)),
        accelerator=plan.hardware.accelerator,
        launch="ranks" if planned.launch == "ranks" else "single",
        command=list(suite.command) if suite.command else None,
        script=script_of(suite, settings, planned.timeout),
        env={**given, **planned.env},
        gpus=list(gpus),
        seed=settings.seed,
        thorough=settings.thorough or planned.thorough,
        leading_devices=0 if planned.leads else suite.leading_devices(planned.cell, plan.hardware.accelerator),
        timeout=planned.timeout,
        keyword=planned.keyword or settings.keyword,
        own_settings=not suite.script and settings_file(suite.workdir) is not None,
        pytest_args=list(suite.pytest_args),
        tests=list(suite.tests),
        skips=[protocol.Skip(checks=list(checks), reason=reason, incomplete=False) for checks, reason in planned.skips],
        frameworks=frameworks if _may_lack_frameworks(plan.builds[assignment.build], settings) else [],
        excusable=[glob for rule in planned.known_issues for glob in rule.checks],
    )


@dataclass(frozen=True, slots=True)
class Building:
    """A line of a build's output, or None once the build has ended."""

    build: str
    line: str | None


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that the user should know, and that is no part of the record."""

    text: str
    # Whether it only tells of progress.
    routine: bool = False


@dataclass(frozen=True, slots=True)
class Prepared:
    """A worker is ready. This message comes before any about that worker's cells."""

    build: str
    stack: SuiteStack
    overrides: Overrides = field(default_factory=Overrides)


@dataclass(frozen=True, slots=True)
class Unavailable:
    """The suite could not be built on this stack. Its cells are dropped, and get no further messages."""

    build: str
    reason: str
    # Whether it cannot be installed on this platform at all, which skips its cells.
    skipped: bool = False


@dataclass(frozen=True, slots=True)
class Started:
    """A cell has started. A second one for a ticket means that the cell began again, as when its node has died."""

    ticket: int
    node: str
    gpus: tuple[str, ...] = ()
    note: str | None = None
    # All its nodes, if it has several.
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class WorkerMessage:
    """A worker's message about a cell. `Done` ends the cell."""

    message: protocol.AboutCell

    @property
    def ticket(self) -> int:
        return self.message["ticket"]

    @property
    def is_bad_news(self) -> bool:
        sent = self.message
        return self.is_failure or (sent["kind"] == "done" and sent["status"] in ("crashed", "timed-out"))

    @property
    def is_failure(self) -> bool:
        """Whether a check went wrong on some rank. Starting its cell again would lose that failure."""
        sent = self.message
        return sent["kind"] == "check" and any(one["outcome"] not in ("passed", "skipped") for one in sent["reports"])


@dataclass(frozen=True, kw_only=True, slots=True)
class Lost:
    """Ends a cell, started or not, whose worker will send no `Done`."""

    ticket: int
    status: Literal["crashed", "timed-out"]
    reason: str
    log: str = ""
    stacks: Mapping[str, str] | None = None


Message = Building | Notice | Prepared | Unavailable | Started | WorkerMessage | Lost


class Executor(Protocol):
    """Used from one thread. Leaving its context stops all that it started, within 5 seconds."""

    @property
    def runtime(self) -> str: ...

    @property
    def machines(self) -> Sequence[Machine]: ...

    def submit(self, assignment: Assignment) -> None:
        """Queue a cell. A retry is submitted before the `poll` that follows the end of the attempt before it."""

    def poll(self, seconds: float) -> Message | None:
        """Start what can start, and wait this long for a message. Raises MachineryError if the run cannot go on."""


# Takes the settings, the plan and the run's name.
OpenExecutor = Callable[[Settings, Plan, str], AbstractContextManager[Executor]]
