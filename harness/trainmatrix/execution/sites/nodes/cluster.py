"""Which nodes a site has, what each can run, and the plan that follows from that."""

import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar

from trainmatrix.base.errors import MachineryError, TrainmatrixError, UsageError
from trainmatrix.base.text import plural, some
from trainmatrix.config.settings import Settings
from trainmatrix.config.suites import Suite
from trainmatrix.execution.sites.nodes.messages import AskRuntime, Request, fingerprint
from trainmatrix.planning.hardware import Hardware
from trainmatrix.planning.plan import Plan, make_plan
from trainmatrix.results.record import Machine

ANSWER_SECONDS = 120.0
#: A node that has answered before, and then sends nothing for this many seconds, is lost.
SILENT_SECONDS = 30.0


class Connection(Protocol):
    """To the process on one node. Nothing here waits."""

    inbox: deque[bytes]
    # Why it can no longer be used.
    broken: str | None

    def send(self, request: Request) -> None: ...


C = TypeVar("C", bound=Connection)


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    # What its manager calls it.
    id: str
    name: str
    # Where other nodes reach it.
    address: str
    connection: Connection
    machine: Machine
    hardware: Hardware
    # The GPUs that are handed out there, or on a CPU run the CPUs.
    devices: int

    @property
    def dependable(self) -> Hardware:
        """What a cell can count on. It does not choose its cards, so it may get the node's weakest."""
        gpus = sorted(self.hardware.gpus, key=lambda gpu: not gpu.is_mig)[: self.devices]
        weakest = min((gpu.capability for gpu in self.hardware.gpus), default=0.0)
        exclusive = any(gpu.exclusive for gpu in self.hardware.gpus)
        gpus = [replace(gpu, capability=weakest, exclusive=exclusive) for gpu in gpus]
        return replace(self.hardware, gpus=tuple(gpus))


class Demand(NamedTuple):
    """This many devices on each of `spread` nodes, which may be any of these."""

    devices: int
    nodes: tuple[Node, ...]
    spread: int = 1


@dataclass(frozen=True, kw_only=True)
class Reservation:
    # The devices on each of its nodes, and the UUIDs of those that are GPUs.
    devices: int
    gpus: Mapping[Node, tuple[str, ...]]
    give_up: Callable[[], object]


class Manager(Protocol):
    """Ray or Slurm, as far as a run needs it. Its methods raise MachineryError if the run cannot go on."""

    # "Ray" and "cluster", for messages.
    name: str
    whole: str
    # Whether nodes commonly see the harness's files, so that it is worth asking before sending them.
    shares_files: bool
    # How long to keep news of a failure back, in case it is only the first sign that the whole site is being ended.
    settling_seconds: float

    def want(self, counts: Mapping[Demand, int]) -> None:
        """Ask for this many reservations of each kind, in place of what was asked before."""

    def listen(self, seconds: float) -> list[Reservation]:
        """Wait this long at most for the nodes' connections, and return the reservations that were granted."""

    def close(self) -> None:
        """End the nodes' processes, and give them a moment to clean up."""


@dataclass(frozen=True, kw_only=True)
class Cluster:
    manager: Manager
    nodes: tuple[Node, ...]
    # Sentences for the reports, about any of the cluster's nodes.
    notes: tuple[str, ...] = ()
    # Why a node cannot be used, by its name. Nodes that are lost during the run are added.
    lost: dict[str, str] = field(default_factory=dict)
    # The names of those that were to be used and did not answer. A plan counts on them, so that it does not shrink.
    absent: tuple[str, ...] = ()

    def describe(self) -> str:
        kinds = Counter(node.dependable.describe() for node in self.nodes)
        return ", ".join(f"{kind} on {plural(count, f'{self.manager.name} node')}" for kind, count in kinds.items())

    def plan(self, settings: Settings, suites: Sequence[Suite]) -> Plan:
        """A cell runs if enough nodes can run their share of it."""
        machines = [node.dependable for node in sorted(self.nodes, key=lambda node: -node.devices)]
        plan = make_plan(settings, suites, *machines, *(machines[0] for _ in self.absent))
        cells = (replace(cell, reason=cell.reason.replace("this machine", "the largest node")) for cell in plan.cells)
        notes = (*self.notes, *_unlike_drivers(self.nodes))
        notes += tuple(f"Node {name} was not used: {self.lost[name]}." for name in self.absent)
        return replace(plan, cells=tuple(cells), hardware=replace(plan.hardware, notes=notes))

    def ask(self, request: Request) -> dict[Node, object]:
        """The answer of each node that gives one. The others are lost, as the executor will find."""
        connections = {node.name: node.connection for node in self.nodes if not node.connection.broken}
        for connection in connections.values():
            connection.send(request)
        wait_for(connections, lambda _, seconds: self.manager.listen(seconds))
        for connection in connections.values():
            connection.broken = connection.broken if connection.inbox else why_silent(connection)
        return {node: pickle.loads(node.connection.inbox.popleft()) for node in self.nodes if node.connection.inbox}

    def runtime(self, settings: Settings, run: str) -> str:
        """The one runtime that all nodes use: `auto` is Docker only if an engine answers on each."""
        answers = self.ask(AskRuntime(settings, run))
        for node, answer in answers.items():
            if isinstance(answer, TrainmatrixError):
                raise (UsageError if isinstance(answer, UsageError) else MachineryError)(f"node {node.name}: {answer}")
        names = set(map(str, answers.values()))
        if len(names) == 1:
            return names.pop().partition("+")[0]
        # An image is the same under any engine.
        return "auto" if any(stack.image for stack in settings.stacks) else "venv"


def _unlike_drivers(nodes: Sequence[Node]) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for node in nodes:
        if node.hardware.driver:
            names.setdefault(node.hardware.driver, []).append(node.name)
    if len(names) > 1:
        listed = [
            f"{driver} on {some(own, 8)}" for driver, own in sorted(names.items(), key=lambda pair: -len(pair[1]))
        ]
        yield f"The nodes have unlike drivers: {'; '.join(listed)}."


def wait_for(connections: Mapping[str, C], listen: Callable[[list[C], float], object]) -> None:
    """Wait until each connection has a frame to read or is broken, or the time is up."""
    deadline = time.monotonic() + ANSWER_SECONDS
    while time.monotonic() < deadline:
        if not (silent := [each for each in connections.values() if not each.inbox and not each.broken]):
            return
        listen(silent, 0.5)


def why_silent(connection: Connection) -> str:
    return connection.broken or f"it did not answer in {ANSWER_SECONDS:.0f} s"


def introductions(
    connections: Mapping[str, C], listen: Callable[[list[C], float], object]
) -> dict[str, tuple[Hardware, Machine]]:
    """What each node that answers says of itself. Wait for their first frames before."""
    own, answered = fingerprint(), {name: each for name, each in connections.items() if each.inbox}
    for name, connection in answered.items():
        if (theirs := connection.inbox.popleft()) != own:
            raise MachineryError(
                f"Node {name} has trainmatrix {theirs.decode()}, and this is {own.decode()}. Install the same on both."
            )
    wait_for(answered, listen)
    return {name: pickle.loads(each.inbox.popleft()) for name, each in answered.items() if each.inbox}


def with_count(hardware: Hardware, count: int, says: str) -> Hardware:
    """It is a fault if the node's driver has fewer GPUs than its manager says."""
    if hardware.problems or len(hardware.gpus) >= count:
        return hardware
    why = hardware.why_no_gpu or f"the driver lists only {len(hardware.gpus)}"
    return replace(hardware, problems=(f"{says} {plural(count, 'GPU')} there, but {why}",))


def gpu_faults(found: Mapping[str, Hardware], site: str, *, lenient: bool) -> dict[str, str]:
    """The nodes whose GPUs cannot be tested, with the reasons. Unless `lenient`, one such node is an error."""
    faults = {name: "; ".join(found[name].problems) for name in sorted(found) if found[name].problems}
    if faults and not lenient:
        raise MachineryError(
            "\n  ".join(
                [f"The {site} has GPUs that cannot be tested:", *(f"node {n}: {why}" for n, why in faults.items())]
            )
            + f"\nRepair those nodes or take them out of the {site}. To run on CPU ranks, use --accelerator cpu."
        )
    return faults


def notes_by_node(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Nodes with the same note share one sentence."""
    nodes: dict[str, list[str]] = {}
    for name in sorted(notes):
        for note in notes[name]:
            nodes.setdefault(note, []).append(name)
    return [f"Node{'s' * (len(names) > 1)} {', '.join(names)}: {note}" for note, names in nodes.items()]


def as_used(name: str, found: tuple[Hardware, Machine], cpus: int | None) -> tuple[Hardware, Machine]:
    """A node under its name in this run. On a CPU run, `cpus` is how many it offers."""
    hardware, machine = found
    if cpus is None:
        return hardware, machine.model_copy(update={"name": name})
    return Hardware(accelerator="cpu", cores=cpus), machine.model_copy(update={"name": name, "gpus": []})
