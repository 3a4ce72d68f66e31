"""The executor for this machine: a warm worker for each suite and stack, for as long as that has cells."""

import contextlib
import itertools
import platform
import queue
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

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
from trainmatrix.execution.scheduler import Capacity, Leases, Pace, Placement, Scheduler, Task
from trainmatrix.execution.sites import Site, workers
from trainmatrix.execution.sites.leases import open_leases
from trainmatrix.execution.sites.workers import Worker, WorkerConnection, WorkerEnded, WorkerOutput
from trainmatrix.planning.plan import Plan, plan_here
from trainmatrix.results.record import SuiteStack
from trainmatrix.runtimes.interface import Environment, Runtime
from trainmatrix.stacks.needs import Needs
from trainmatrix_kit.wire import protocol

_STOP_SECONDS = 4.5
_START_ATTEMPTS = 3

# What the threads of the build queue and of the workers post to the executor's thread.
_Posted = BuildUpdate | tuple[WorkerConnection, WorkerOutput]


class _Group(NamedTuple):
    build: str
    # Whether each of its cells gets a worker of its own.
    alone: bool
    # Whether its cells span nodes. Only their workers get the machine's network.
    spans: bool


def _group_of(worker: Worker) -> _Group:
    """Whose cells it takes, if it is not a single cell's."""
    return _Group(worker.build, False, worker.spans)


@contextlib.contextmanager
def open_local_site(settings: Settings, *, lenient: bool) -> Iterator[Site]:
    plan = plan_here(settings)
    yield Site(
        plan=plan, hardware=plan.hardware.describe(), open_executor=open_local, nodes={platform.node(): plan.hardware}
    )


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
        self._failed_starts: Counter[_Group] = Counter()
        # The orders for parts that no worker has been sent yet.
        self._orders: dict[int, protocol.Go | protocol.Cancel] = {}
        self._noticed: set[str] = set()
        self._build_queues: list[BuildQueue] = []
        self._unbuilt: list[str] = []
        self._keep_warm = keep_warm
        self._pace = Pace()
        self._closed = False

    def submit(self, assignment: Assignment) -> None:
        self._unbuilt += [] if assignment.build in self._import_seconds else [assignment.build]
        longest = self._import_seconds.get(assignment.build, workers.LEAST_IMPORT_SECONDS)
        self._import_seconds[assignment.build] = max(longest, assignment.planned.timeout)
        self._queue(assignment, alone=self._settings.isolate or assignment.alone)

    def order(self, order: protocol.Go | protocol.Cancel) -> None:
        """For a part of a cell that spans nodes."""
        worker = next((one for one in self._workers.values() if order["ticket"] in one.assignments), None)
        if worker and worker.ready:
            worker.order(order)
        elif worker or order["ticket"] in self._waiting:
            self._orders[order["ticket"]] = order

    def poll(self, seconds: float) -> Message | None:
        if self._unbuilt:
            builds, self._unbuilt = {name: self._plan.builds[name] for name in self._unbuilt}, []
            self._build_queues.append(BuildQueue(self._runtime, builds, self._post))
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
        for build_queue in self._build_queues:
            build_queue.close()
        for connection in self._workers:
            connection.join(deadline - time.monotonic())
        for worker in self._workers.values():
            worker.remove_shared_folders()

    def _post(self, item: _Posted) -> None:
        while not self._closed:
            with contextlib.suppress(queue.Full):
                return self._inbox.put(item, timeout=0.05)

    def _notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            self._outbox.append(Notice(text))

    def _queue(self, assignment: Assignment, *, alone: bool) -> None:
        devices = assignment.planned.per_node
        eligible = self._plan.hardware.eligible(assignment.planned.cell.devices, assignment.planned.capability)
        # The least capable GPUs come first, which keeps the better ones for the cells that need them.
        gpus = assignment.gpus or tuple(gpu.uuid for gpu in sorted(eligible, key=lambda gpu: gpu.capability))
        self._waiting[assignment.ticket] = assignment
        group = _Group(assignment.build, alone, assignment.part is not None)
        self._scheduler.add(
            Task(ticket=assignment.ticket, group=group, devices=devices, seconds=assignment.expected_seconds, gpus=gpus)
        )

    def _shared(self) -> dict[_Group, Worker]:
        return {
            _group_of(worker): worker for worker in self._workers.values() if not worker.request and not worker.retired
        }

    def _groups(self, *, alone: bool) -> list[_Group]:
        """Of the builds that are ready."""
        return [_Group(build, alone, spans) for build in self._environments for spans in (False, True)]

    def _open_workers(self) -> None:
        """A worker starts before the earlier ones run out of cells, so that no device idles during its imports."""
        shared = self._shared()
        ahead = sum(map(self._scheduler.waiting, shared))
        lead = self._scheduler.capacity.cells + self._pace.cells_during_an_import(time.monotonic())
        for group in self._groups(alone=False):
            waiting = self._scheduler.waiting(group)
            if waiting and group not in shared and ahead <= lead:
                self._new_worker(group, [gpu.uuid for gpu in self._plan.hardware.gpus])
                ahead += waiting

    def _new_worker(self, group: _Group, gpus: Sequence[str]) -> Worker:
        build, environment, seconds = (
            self._plan.builds[group.build],
            self._environments[group.build],
            self._import_seconds[group.build],
        )
        start = start_request(build, self._settings, environment.overrides, seconds, spans=group.spans)
        env = build.env_on(self._plan.hardware.accelerator)
        connection = WorkerConnection(environment, env, gpus, start, lambda *item: self._post(item))
        worker = Worker(build=group.build, connection=connection, import_seconds=seconds, spans=group.spans)
        return self._workers.setdefault(connection, worker)

    def _start_assignments(self) -> None:
        warm = {group: worker for group, worker in self._shared().items() if worker.ready}
        ready = {*warm, *self._groups(alone=True)}
        while placement := self._scheduler.take(ready):
            group = cast(_Group, placement.task.group)
            self._start(self._waiting.pop(placement.task.ticket), placement, group, warm.get(group))
        if not self._scheduler.running and any(map(self._scheduler.waiting, ready)):
            self._notice("waiting for GPUs that another run has leased")

    def _start(self, assignment: Assignment, placement: Placement, group: _Group, worker: Worker | None) -> None:
        request = run_request(assignment, self._plan, self._settings, placement.gpus)
        note = self._notes.get(assignment.ticket)
        self._outbox.append(Started(assignment.ticket, platform.node(), placement.gpus, note))
        if worker:
            self._run(worker, assignment, request)
        else:
            worker = self._new_worker(group, placement.gpus)
            worker.request, worker.assignments[assignment.ticket] = request, assignment

    def _run(self, worker: Worker, assignment: Assignment, request: protocol.Run) -> None:
        worker.run(assignment, request)
        if order := self._orders.pop(assignment.ticket, None):
            worker.order(order)

    def _retire_workers(self) -> None:
        for worker in self._workers.values():
            if worker.retired:
                continue
            wanted = self._keep_warm or self._scheduler.waiting(_group_of(worker))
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
        for alone, spans in itertools.product((False, True), repeat=2):
            for task in self._scheduler.drop(_Group(unavailable.build, alone, spans)):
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
                self._pace.cell_ended(time.monotonic())
                self._notes.pop(ticket, None)
            elif message.is_failure:
                worker.failing.add(ticket)

    def _worker_ready(self, worker: Worker, ready: protocol.Ready) -> None:
        worker.ready = True
        self._pace.imported_in(time.monotonic() - worker.started)
        del self._failed_starts[_group_of(worker)]
        environment = self._environments[worker.build]
        stack = SuiteStack(
            environment=environment.name,
            image_digest=environment.image_digest,
            interpreter=environment.origin.interpreter,
            base_image=environment.origin.base_image,
            frameworks=list(dict.fromkeys(Needs.of(self._plan.builds[worker.build]).frameworks)),
            python=ready["python"],
            packages=ready["packages"],
            added={name: ready["packages"].get(name, "") for name in environment.overrides.added},
        )
        self._outbox.append(Prepared(worker.build, stack, environment.overrides))
        if ready["cold"]:
            self._notice(f"{worker.build}: ranks start cold, which is slower, because {ready['cold']}")
        if worker.request:
            self._run(worker, worker.assignments[worker.request["ticket"]], worker.request)

    def _worker_ended(self, worker: Worker, ended: WorkerEnded) -> None:
        for ticket in worker.assignments:
            self._scheduler.finish(ticket)
        worker.remove_shared_folders()
        if worker.retired and not worker.stuck:
            return
        if isinstance(ended.error, BuildError):
            return self._give_up(Unavailable(worker.build, str(ended.error)))
        if ended.error:
            raise ended.error
        lost = list(worker.assignments.values())
        if not worker.ready and not worker.request:
            self._failed_starts[_group_of(worker)] += 1
            # An import that raises or hangs will do so again; one that was killed may succeed next time.
            will_repeat = worker.import_timed_out(ended) or ended.code == 1
            if will_repeat or self._failed_starts[_group_of(worker)] >= _START_ATTEMPTS:
                lost = [self._waiting.pop(task.ticket) for task in self._scheduler.drop(_group_of(worker))]
        for assignment in lost:
            # Any of the cells that shared the worker may have ended it. Running each alone shows which one did.
            if len(worker.assignments) > 1 and assignment.ticket not in worker.failing and not assignment.part:
                self._notes[assignment.ticket] = f"ran again in a worker of its own, as a shared one ended ({ended})"
                self._queue(assignment, alone=True)
            else:
                self._outbox.append(worker.lost(assignment, ended))
