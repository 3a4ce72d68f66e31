"""The executor for this machine: a warm worker for each suite and stack, for as long as that has cells."""

import contextlib
import platform
import queue
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainmatrix.base.errors import BuildError
from trainmatrix.config.settings import Settings
from trainmatrix.execution.builds import BuildQueue, BuildUpdate, Built, runtime_for
from trainmatrix.execution.executor import (
    Assignment,
    Message,
    Notice,
    Prepared,
    Started,
    Unavailable,
    WorkerMessage,
    describe_machine,
    run_request,
    start_request,
)
from trainmatrix.execution.scheduler import Capacity, Leases, Placement, Scheduler, Task
from trainmatrix.execution.sites import Site, workers
from trainmatrix.execution.sites.leases import open_leases
from trainmatrix.execution.sites.workers import Worker, WorkerConnection, WorkerEnded, WorkerOutput
from trainmatrix.planning.plan import Plan, plan_here
from trainmatrix.results.record import SuiteStack
from trainmatrix.runtimes.interface import Environment, Runtime
from trainmatrix_kit.wire import protocol

_STOP_SECONDS = 4.5
_START_ATTEMPTS = 3

# What the threads of the build queue and of the workers post to the executor's thread.
_Posted = BuildUpdate | tuple[WorkerConnection, WorkerOutput]


class _Group(NamedTuple):
    build: str
    # Whether each of its cells gets a worker of its own.
    alone: bool


@contextlib.contextmanager
def open_local_site(settings: Settings) -> Iterator[Site]:
    plan = plan_here(settings)
    yield Site(plan=plan, hardware=plan.hardware.describe(), open_executor=open_local)


@contextlib.contextmanager
def open_local(settings: Settings, plan: Plan, run: str, *, keep_warm: bool = False) -> Iterator["LocalExecutor"]:
    """`keep_warm` keeps a worker that has no cell left, for a node that is sent its cells one by one."""
    with (
        runtime_for(settings, plan.hardware, run, plan.builds.values()) as runtime,
        open_leases() as leases,
        contextlib.closing(LocalExecutor(settings, plan, runtime, leases, keep_warm)) as executor,
    ):
        yield executor


class LocalExecutor:
    def __init__(
        self, settings: Settings, plan: Plan, runtime: Runtime, leases: Leases, keep_warm: bool = False
    ) -> None:
        self.runtime, self.machines = runtime.name, [describe_machine(plan.hardware)]
        self._settings, self._plan, self._runtime = settings, plan, runtime
        self._scheduler = Scheduler(Capacity.of(plan.hardware, settings.jobs), leases)
        # Bounded, so that workers wait for the host rather than fill its memory with logs.
        self._inbox: queue.Queue[_Posted] = queue.Queue(16)
        self._outbox: deque[Message] = deque()
        self._waiting: dict[int, Assignment] = {}
        self._notes: dict[int, str] = {}
        self._import_seconds: dict[str, float] = {}
        self._environments: dict[str, Environment] = {}
        self._workers: dict[WorkerConnection, Worker] = {}
        self._failed_starts: Counter[str] = Counter()
        self._noticed: set[str] = set()
        self._build_queue: BuildQueue | None = None
        self._keep_warm = keep_warm
        self._closed = False

    def submit(self, assignment: Assignment) -> None:
        longest = self._import_seconds.get(assignment.build, workers.LEAST_IMPORT_SECONDS)
        self._import_seconds[assignment.build] = max(longest, assignment.planned.timeout)
        self._queue(assignment, alone=self._settings.isolate)

    def poll(self, seconds: float) -> Message | None:
        if self._build_queue is None:
            builds = {name: self._plan.builds[name] for name in self._import_seconds}
            self._build_queue = BuildQueue(self._runtime, builds, self._post)
        if not self._outbox:
            self._open_workers()
            self._start_assignments()
            self._retire_workers()
        if not self._outbox:
            with contextlib.suppress(queue.Empty):
                self._receive(self._inbox.get(timeout=seconds))
        return self._outbox.popleft() if self._outbox else None

    def close(self) -> None:
        self._closed = True
        deadline = time.monotonic() + _STOP_SECONDS
        for connection in self._workers:
            connection.stop()
        if self._build_queue:
            self._build_queue.close()
        for connection in self._workers:
            connection.join(deadline - time.monotonic())

    def _post(self, item: _Posted) -> None:
        while not self._closed:
            with contextlib.suppress(queue.Full):
                return self._inbox.put(item, timeout=0.05)

    def _notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            self._outbox.append(Notice(text))

    def _queue(self, assignment: Assignment, *, alone: bool) -> None:
        devices = assignment.planned.cell.devices
        eligible = self._plan.hardware.eligible(devices, assignment.planned.capability)
        # The least capable GPUs come first, which keeps the better ones for the cells that need them.
        gpus = assignment.gpus or tuple(gpu.uuid for gpu in sorted(eligible, key=lambda gpu: gpu.capability))
        self._waiting[assignment.ticket] = assignment
        group = _Group(assignment.build, alone)
        self._scheduler.add(
            Task(ticket=assignment.ticket, group=group, devices=devices, seconds=assignment.expected_seconds, gpus=gpus)
        )

    def _shared(self) -> dict[str, Worker]:
        return {worker.build: worker for worker in self._workers.values() if not worker.request and not worker.retired}

    def _open_workers(self) -> None:
        """A worker starts just before the earlier ones run out of cells, so that no device idles during its imports."""
        shared = self._shared()
        ahead = sum(self._scheduler.waiting(_Group(build, False)) for build in shared)
        for build in self._environments:
            waiting = self._scheduler.waiting(_Group(build, False))
            if waiting and build not in shared and ahead <= self._scheduler.capacity.cells:
                self._new_worker(build, [gpu.uuid for gpu in self._plan.hardware.gpus])
                ahead += waiting

    def _new_worker(self, build: str, gpus: Sequence[str]) -> Worker:
        seconds = self._import_seconds[build]
        start = start_request(self._plan.builds[build], self._settings, self._environments[build].overrides, seconds)
        env = self._plan.builds[build].env_on(self._plan.hardware.accelerator)
        connection = WorkerConnection(self._environments[build], env, gpus, start, lambda *item: self._post(item))
        self._workers[connection] = Worker(build=build, connection=connection, import_seconds=seconds)
        return self._workers[connection]

    def _start_assignments(self) -> None:
        warm = {build: worker for build, worker in self._shared().items() if worker.ready}
        ready = {_Group(build, False) for build in warm} | {_Group(build, True) for build in self._environments}
        while placement := self._scheduler.take(ready):
            assignment = self._waiting.pop(placement.task.ticket)
            alone = placement.task.group == _Group(assignment.build, True)
            self._start(assignment, placement, None if alone else warm[assignment.build])
        if not self._scheduler.running and any(map(self._scheduler.waiting, ready)):
            self._notice("waiting for GPUs that another run has leased")

    def _start(self, assignment: Assignment, placement: Placement, worker: Worker | None) -> None:
        request = run_request(assignment, self._plan, self._settings, placement.gpus)
        note = self._notes.get(assignment.ticket)
        self._outbox.append(Started(assignment.ticket, platform.node(), placement.gpus, note))
        if worker:
            worker.run(assignment, request)
        else:
            worker = self._new_worker(assignment.build, placement.gpus)
            worker.request, worker.assignments[assignment.ticket] = request, assignment

    def _retire_workers(self) -> None:
        for worker in self._workers.values():
            if worker.retired:
                continue
            wanted = self._keep_warm or self._scheduler.waiting(_Group(worker.build, False))
            if not worker.assignments and (worker.request or not wanted):
                worker.retire()
            elif self._inbox.empty() and worker.is_overdue():
                worker.stuck = True
                worker.retire()

    def _receive(self, item: _Posted) -> None:
        match item:
            case Exception():
                raise item
            case Built():
                self._environments[item.build] = item.environment
            case (connection, WorkerEnded() as ended):
                self._worker_ended(self._workers.pop(connection), ended)
            case (connection, output):
                self._worker_message(self._workers[connection], output)
            case Unavailable():
                self._give_up(item)
            case _:
                self._outbox.append(item)

    def _give_up(self, unavailable: Unavailable) -> None:
        for alone in (False, True):
            for task in self._scheduler.drop(_Group(unavailable.build, alone)):
                del self._waiting[task.ticket]
        self._outbox.append(unavailable)

    def _worker_message(self, worker: Worker, output: protocol.Ready | protocol.AboutCell) -> None:
        if output["kind"] == "ready":
            self._worker_ready(worker, output)
        elif (ticket := output["ticket"]) in worker.assignments:
            message = WorkerMessage(output)
            self._outbox.append(message)
            if output["kind"] == "done":
                worker.release(ticket)
                self._scheduler.finish(ticket)
                self._notes.pop(ticket, None)
            elif message.is_failure:
                worker.failing.add(ticket)

    def _worker_ready(self, worker: Worker, ready: protocol.Ready) -> None:
        worker.ready = True
        del self._failed_starts[worker.build]
        environment = self._environments[worker.build]
        stack = SuiteStack(
            environment=environment.name,
            image_digest=environment.image_digest,
            interpreter=environment.origin.interpreter,
            python=ready["python"],
            packages=ready["packages"],
            added={name: ready["packages"].get(name, "") for name in environment.overrides.added},
        )
        self._outbox.append(Prepared(worker.build, stack, environment.overrides))
        if ready["cold"]:
            self._notice(f"{worker.build}: ranks start cold, which is slower, because {ready['cold']}")
        if worker.request:
            worker.run(worker.assignments[worker.request["ticket"]], worker.request)

    def _worker_ended(self, worker: Worker, ended: WorkerEnded) -> None:
        for ticket in worker.assignments:
            self._scheduler.finish(ticket)
        if worker.retired and not worker.stuck:
            return
        if isinstance(ended.error, BuildError):
            return self._give_up(Unavailable(worker.build, str(ended.error)))
        if ended.error:
            raise ended.error
        lost = list(worker.assignments.values())
        if not worker.ready and not worker.request:
            self._failed_starts[worker.build] += 1
            # An import that raises or hangs will do so again; one that was killed may succeed next time.
            will_repeat = worker.import_timed_out(ended) or ended.code == 1
            if will_repeat or self._failed_starts[worker.build] >= _START_ATTEMPTS:
                lost = [self._waiting.pop(task.ticket) for task in self._scheduler.drop(_Group(worker.build, False))]
        for assignment in lost:
            # Any of the cells that shared the worker may have ended it. Running each alone shows which one did.
            if len(worker.assignments) > 1 and assignment.ticket not in worker.failing:
                self._notes[assignment.ticket] = f"ran again in a worker of its own, as a shared one ended ({ended})"
                self._queue(assignment, alone=True)
            else:
                self._outbox.append(worker.lost(assignment, ended))
