"""The interface between a run, which judges and records cells, and an executor, which places and starts them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from trainmatrix.plan import Plan, PlannedCell
from trainmatrix.record import Machine, SuiteStack
from trainmatrix.settings import Settings
from trainmatrix_kit import protocol


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    """One attempt at a cell. Its ticket is unique in the run."""

    ticket: int
    planned: PlannedCell
    expected_seconds: float = 0.0
    # The UUIDs of its GPUs, where a cluster has already chosen them.
    gpus: tuple[str, ...] = ()

    @property
    def suite(self) -> str:
        return self.planned.cell.suite


def worker_env(plan: Plan, settings: Settings, suite: str) -> dict[str, str]:
    return {**plan.suites[suite].env_on(plan.hardware.accelerator), **settings.env}


def run_request(job: Job, plan: Plan, settings: Settings, gpus: Sequence[str]) -> protocol.Run:
    planned, command = job.planned, plan.suites[job.suite].command
    given = worker_env(plan, settings, job.suite)
    # The runtime has put the environment and the kit in front of these two, which setting them again would undo.
    given = {name: value for name, value in given.items() if name not in ("PATH", "PYTHONPATH")}
    return protocol.Run(
        kind="run",
        ticket=job.ticket,
        cell=planned.cell.id,
        accelerator=plan.hardware.accelerator,
        launch="ranks" if planned.launch == "ranks" else "single",
        command=list(command) if command else None,
        env={**given, **planned.env},
        gpus=list(gpus),
        seed=settings.seed,
        timeout=planned.timeout,
        keyword=planned.keyword or settings.keyword,
        skips=[protocol.Skip(checks=list(checks), reason=reason) for checks, reason in planned.skips],
    )


@dataclass(frozen=True, slots=True)
class Building:
    """A line of a build's output, or None once the build has ended."""

    suite: str
    line: str | None


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that the user should know, and that is no part of the record."""

    text: str


@dataclass(frozen=True, slots=True)
class Prepared:
    """A worker is ready. It comes before anything is heard from that worker's jobs."""

    suite: str
    stack: SuiteStack


@dataclass(frozen=True, slots=True)
class Unavailable:
    """The suite could not be built. Its jobs are dropped, and nothing more is heard of them."""

    suite: str
    reason: str


@dataclass(frozen=True, slots=True)
class Started:
    """A job has its place. If it comes again for a ticket, the job begins afresh, as when its node has died."""

    ticket: int
    node: str
    gpus: tuple[str, ...] = ()
    note: str | None = None


@dataclass(frozen=True, slots=True)
class Heard:
    """What the worker said about a job. `Done` ends the job."""

    message: protocol.CheckEnded | protocol.File | protocol.Done

    @property
    def is_failure(self) -> bool:
        """Whether a check went wrong on some rank. Beginning its job afresh would wipe that out."""
        said = self.message
        return said["kind"] == "check" and any(one["outcome"] not in ("passed", "skipped") for one in said["reports"])


@dataclass(frozen=True, kw_only=True, slots=True)
class Lost:
    """Ends a job, started or not, whose worker will send no `Done`."""

    ticket: int
    status: Literal["crashed", "timed-out"]
    reason: str
    log: str = ""
    stacks: Mapping[str, str] | None = None


Message = Building | Notice | Prepared | Unavailable | Started | Heard | Lost


class Executor(Protocol):
    """Used from one thread. Leaving its context stops all that it started, within 5 seconds."""

    @property
    def runtime(self) -> str: ...

    @property
    def machines(self) -> Sequence[Machine]: ...

    def submit(self, job: Job) -> None:
        """Queue a job. A retry is submitted before the `poll` that follows the end of the attempt before it."""

    def poll(self, seconds: float) -> Message | None:
        """Get on with the work, and wait this long for a message. Raises MachineryError if nothing can go on."""


# Takes the settings, the plan and the run's name.
OpenExecutor = Callable[[Settings, Plan, str], AbstractContextManager[Executor]]
