"""Which nodes a cluster has, what each can run, and the plan that follows from that."""

import contextlib
import pickle
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from trainmatrix.base.errors import MachineryError, TrainmatrixError, UsageError
from trainmatrix.config.settings import Settings
from trainmatrix.config.suites import Suite
from trainmatrix.execution.sites.ray.connection import NodeConnection, close_all, connected, listen
from trainmatrix.execution.sites.ray.messages import AskRuntime, fingerprint
from trainmatrix.planning.hardware import Hardware
from trainmatrix.planning.plan import Plan, make_plan
from trainmatrix.results.record import Machine

_ANSWER_SECONDS = 120.0
# KubeRay and the cluster launcher give each node this label, and `ray start` alone does not.
_GROUP_LABEL = "ray.io/node-group"


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    id: str
    name: str
    connection: NodeConnection
    machine: Machine
    hardware: Hardware
    # The GPUs that Ray hands out there, or on a CPU run the CPUs.
    devices: int

    @property
    def dependable(self) -> Hardware:
        """What a cell can count on. Ray chooses its cards, so it may get the node's weakest."""
        gpus = sorted(self.hardware.gpus, key=lambda gpu: not gpu.is_mig)[: self.devices]
        weakest = min((gpu.capability for gpu in self.hardware.gpus), default=0.0)
        exclusive = any(gpu.exclusive for gpu in self.hardware.gpus)
        gpus = [replace(gpu, capability=weakest, exclusive=exclusive) for gpu in gpus]
        return replace(self.hardware, gpus=tuple(gpus))


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]
    # Sentences for the reports, about any of the cluster's nodes.
    notes: tuple[str, ...] = ()

    def describe(self) -> str:
        kinds = Counter(node.dependable.describe() for node in self.nodes)
        return ", ".join(f"{kind} on {count} Ray node{'s' * (count > 1)}" for kind, count in kinds.items())

    def plan(self, settings: Settings, suites: Sequence[Suite]) -> Plan:
        """A cell runs if some node can run it. No cell spans two nodes."""
        largest_first = sorted(self.nodes, key=lambda node: -node.devices)
        plan = make_plan(settings, suites, *(node.dependable for node in largest_first))
        cells = (replace(cell, reason=cell.reason.replace("this machine", "the largest node")) for cell in plan.cells)
        return replace(plan, cells=tuple(cells), hardware=replace(plan.hardware, notes=self.notes))

    def runtime(self, settings: Settings, run: str) -> str:
        """The one runtime that all nodes use: `auto` is Docker only if an engine answers on each."""
        for node in self.nodes:
            node.connection.send(AskRuntime(settings, run))
        frames = _answers({node.name: node.connection for node in self.nodes})
        answers = {name: pickle.loads(frame) for name, frame in frames.items()}
        for name, answer in answers.items():
            if isinstance(answer, TrainmatrixError):
                raise (UsageError if isinstance(answer, UsageError) else MachineryError)(f"node {name}: {answer}")
        names = set(answers.values())
        if len(names) == 1:
            return str(names.pop().partition("+")[0])
        # An image is the same under any engine.
        return "auto" if any(stack.image for stack in settings.stacks) else "venv"


@contextlib.contextmanager
def open_cluster(address: str, accelerator: str) -> Iterator[Cluster]:
    if accelerator == "mps":
        raise UsageError("--ray places cells by GPUs or CPUs, so it cannot go with --accelerator mps.")
    with connected(address):
        alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"])
        resource = "GPU" if _uses_gpus(alive, accelerator, address) else "CPU"
        hosts = Counter(node["NodeManagerHostname"] for node in alive)
        listed = {_name(node, hosts): node for node in alive}
        useful = {name: node for name, node in listed.items() if node["Resources"].get(resource, 0) >= 1}
        if not useful:
            raise UsageError(f"No node of the Ray cluster at {address} has a {resource}; `ray status` shows them.")
        # Ray counts no GPU on a node whose driver is broken, so the nodes that will run nothing are asked as well.
        asked = useful if accelerator == "cpu" else listed
        connections = {name: NodeConnection(node["NodeID"]) for name, node in asked.items()}
        try:
            living = _without_dead(connections, {name: node["NodeID"] for name, node in listed.items()})
            working = {name: living[name] for name in sorted(living) if name in useful}
            if not working:
                raise MachineryError("Every node of the Ray cluster was lost before the run began; see `ray status`.")
            _require_same_trainmatrix(_answers(working))
            found = {name: pickle.loads(frame) for name, frame in _answers(working).items()}
            hardware = {name: own for name, (own, _) in found.items()}
            hardware |= _ask_idle({name: connection for name, connection in living.items() if name not in working})
            notes: list[str] = []
            if accelerator != "cpu":
                _require_sound_gpus(hardware)
                notes += _notes(hardware, {name: listed[name] for name in living})
            if accelerator == "auto" and resource == "CPU":
                notes.append("Ray counted no GPU on any node when the run began, so the cells ran on CPUs.")
            nodes = tuple(_node(name, listed[name], connections[name], found[name], resource) for name in working)
            yield Cluster(nodes, tuple(notes))
        finally:
            close_all(list(connections.values()))


def _uses_gpus(alive: Sequence[Mapping[str, Any]], accelerator: str, address: str) -> bool:
    if accelerator != "auto":
        return accelerator == "cuda"
    if any(node["Resources"].get("GPU", 0) >= 1 for node in alive):
        return True
    # Ray does not tell a driver which kinds of node its autoscaler could start.
    if any(node.get("Labels", {}).get(_GROUP_LABEL) for node in alive):
        raise UsageError(
            f"No node of the Ray cluster at {address} has a GPU just now. KubeRay or Ray's cluster launcher manages "
            "it, so its GPU workers may be scaled to zero. Start them first, or give --accelerator cpu to run on CPUs."
        )
    return False


def _ask_idle(connections: Mapping[str, NodeConnection]) -> dict[str, Hardware]:
    """The hardware of the nodes that will run nothing. One that lacks this trainmatrix is left out."""
    own = fingerprint()
    able = {name: each for name, each in connections.items() if each.inbox and each.inbox.popleft() == own}
    _wait_for(able)
    found = {name: pickle.loads(connection.inbox.popleft())[0] for name, connection in able.items() if connection.inbox}
    close_all(list(connections.values()))
    return found


def _require_sound_gpus(found: Mapping[str, Hardware]) -> None:
    if faults := [f"node {name}: {problem}" for name in sorted(found) for problem in found[name].problems]:
        raise MachineryError(
            "\n  ".join(["The Ray cluster has GPUs that cannot be tested:", *faults])
            + "\nRepair those nodes or take them out of the cluster; CUDA_VISIBLE_DEVICES hides no card on a Ray node. "
            "To run on CPU ranks, use --accelerator cpu."
        )


def _notes(found: Mapping[str, Hardware], listed: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """What the reports must say about the nodes' GPUs. Nodes with the same note share one sentence."""
    nodes: dict[str, list[str]] = {}
    for name in sorted(listed):
        counted = int(listed[name]["Resources"].get("GPU", 0))
        if name not in found:
            notes = ["It did not answer, or lacks this trainmatrix, so it was not checked for GPU faults."]
        else:
            notes = list(found[name].notes)
            if (present := len(found[name].gpus)) > counted:
                notes.append(f"Ray counts {counted} of its {present} GPUs, and the rest were not tested.")
        for note in notes:
            nodes.setdefault(note, []).append(name)
    return (f"Node{'s' * (len(names) > 1)} {', '.join(names)}: {note}" for note, names in nodes.items())


def _name(node: Mapping[str, Any], hosts: Counter[str]) -> str:
    host = node["NodeManagerHostname"]
    return host if hosts[host] == 1 else f"{host}-{node['NodeID'][:8]}"


def _wait_for(connections: Mapping[str, NodeConnection]) -> None:
    """Wait until each connection has a frame to read or is broken, or the time is up."""
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        if not (silent := [each for each in connections.values() if not each.inbox and not each.broken]):
            return
        listen(silent, 0.5)


def _without_dead(connections: Mapping[str, NodeConnection], ids: Mapping[str, str]) -> dict[str, NodeConnection]:
    """Ray lists a node as alive for some seconds after its death, which shows only when it fails to answer."""
    _wait_for(connections)
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    return {name: connection for name, connection in connections.items() if ids[name] in alive}


def _answers(connections: Mapping[str, NodeConnection]) -> dict[str, bytes]:
    """The next frame from each connection."""
    _wait_for(connections)
    for name, connection in connections.items():
        if connection.inbox:
            continue
        if why := connection.broken:
            raise MachineryError(f"Cannot use node {name}: {why}. Every node needs trainmatrix in Ray's Python.")
        raise MachineryError(f"Node {name} did not answer in {_ANSWER_SECONDS:.0f} s; see `ray status`.")
    return {name: connection.inbox.popleft() for name, connection in connections.items()}


def _require_same_trainmatrix(fingerprints: Mapping[str, bytes]) -> None:
    own = fingerprint()
    for name, theirs in fingerprints.items():
        if theirs != own:
            raise MachineryError(
                f"Node {name} has trainmatrix {theirs.decode()}, and this is {own.decode()}. Install the same on both."
            )


def _node(
    name: str, listed: Mapping[str, Any], connection: NodeConnection, found: tuple[Hardware, Machine], resource: str
) -> Node:
    hardware, machine = found
    devices = int(listed["Resources"][resource])
    if resource == "CPU":
        hardware, machine = Hardware(accelerator="cpu", cores=devices), machine.model_copy(update={"gpus": []})
    elif len(hardware.gpus) < devices:
        why = hardware.why_no_gpu or f"the driver lists only {len(hardware.gpus)}"
        raise MachineryError(
            f"Ray counts {devices} GPUs on node {name}, but {why}. Run `trainmatrix doctor` there, "
            "or use --accelerator cpu."
        )
    machine = machine.model_copy(update={"name": name})
    return Node(
        id=listed["NodeID"], name=name, connection=connection, machine=machine, hardware=hardware, devices=devices
    )
