"""Which nodes a cluster has, what each can run, and the plan that follows from that."""

import contextlib
import pickle
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from trainmatrix.cluster.connection import Line, connected, hang_up, listen
from trainmatrix.cluster.orders import Probe, fingerprint
from trainmatrix.errors import MachineryError, TrainmatrixError, UsageError
from trainmatrix.hardware import Hardware
from trainmatrix.plan import Plan, make_plan
from trainmatrix.record import Machine
from trainmatrix.settings import Settings
from trainmatrix.suites import Suite

_ANSWER_SECONDS = 120.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    id: str
    name: str
    line: Line
    machine: Machine
    hardware: Hardware
    # The GPUs that Ray hands out there, or on a CPU run the CPUs.
    devices: int

    @property
    def dependable(self) -> Hardware:
        """What a cell can count on. Ray chooses its cards, so it may get the node's weakest."""
        gpus = sorted(self.hardware.gpus, key=lambda gpu: not gpu.is_mig)[: self.devices]
        weakest = min((gpu.capability for gpu in self.hardware.gpus), default=0.0)
        return replace(self.hardware, gpus=tuple(replace(gpu, capability=weakest) for gpu in gpus))


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]

    def describe(self) -> str:
        kinds = Counter(node.dependable.describe() for node in self.nodes)
        return ", ".join(f"{kind} on {count} Ray node{'s' * (count > 1)}" for kind, count in kinds.items())

    def plan(self, settings: Settings, suites: Sequence[Suite]) -> Plan:
        """A cell runs if some node can run it: none spans two."""
        largest_first = sorted(self.nodes, key=lambda node: -node.devices)
        plan = make_plan(settings, suites, *(node.dependable for node in largest_first))
        cells = (replace(cell, reason=cell.reason.replace("this machine", "the largest node")) for cell in plan.cells)
        return replace(plan, cells=tuple(cells))

    def runtime(self, settings: Settings, run: str) -> str:
        """One for all nodes: `auto` is Docker only if an engine answers on each."""
        for node in self.nodes:
            # The nodes cannot see the local packages yet.
            overrides = settings.overrides if settings.runtime == "current" else ()
            node.line.send(Probe(replace(settings, overrides=overrides), run))
        frames = _answers({node.name: node.line for node in self.nodes})
        answers = {name: pickle.loads(frame) for name, frame in frames.items()}
        for name, answer in answers.items():
            if isinstance(answer, TrainmatrixError):
                raise (UsageError if isinstance(answer, UsageError) else MachineryError)(f"node {name}: {answer}")
        names = set(answers.values())
        return names.pop() if len(names) == 1 else "venv"


@contextlib.contextmanager
def open_cluster(address: str, accelerator: str) -> Iterator[Cluster]:
    if accelerator == "mps":
        raise UsageError("--ray places cells by GPUs or CPUs, so it cannot go with --accelerator mps.")
    with connected(address):
        alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"])
        if accelerator == "auto":
            accelerator = "cuda" if any(node["Resources"].get("GPU", 0) >= 1 for node in alive) else "cpu"
        resource = "GPU" if accelerator == "cuda" else "CPU"
        hosts = Counter(node["NodeManagerHostname"] for node in alive)
        useful = {_name(node, hosts): node for node in alive if node["Resources"].get(resource, 0) >= 1}
        if not useful:
            raise UsageError(f"No node of the Ray cluster at {address} has a {resource}; `ray status` shows them.")
        lines = {name: Line(node["NodeID"]) for name, node in useful.items()}
        try:
            living = _without_dead(lines, {name: node["NodeID"] for name, node in useful.items()})
            _require_same_trainmatrix(_answers(living))
            found = _answers(living)
            yield Cluster(
                tuple(_node(name, useful[name], lines[name], found[name], resource) for name in sorted(living))
            )
        finally:
            hang_up(list(lines.values()))


def _name(node: Mapping[str, Any], hosts: Counter[str]) -> str:
    host = node["NodeManagerHostname"]
    return host if hosts[host] == 1 else f"{host}-{node['NodeID'][:8]}"


def _wait_for(lines: Mapping[str, Line]) -> None:
    """Until each has a frame to read or is broken, or the time is up."""
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        if not (silent := [line for line in lines.values() if not line.heard and not line.broken]):
            return
        listen(silent, 0.5)


def _without_dead(lines: Mapping[str, Line], ids: Mapping[str, str]) -> dict[str, Line]:
    """Ray lists a node as alive for some seconds after its death, which shows only when it fails to answer."""
    _wait_for(lines)
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    if not (living := {name: line for name, line in lines.items() if ids[name] in alive}):
        raise MachineryError("Every node of the Ray cluster was lost before the run began; see `ray status`.")
    return living


def _answers(lines: Mapping[str, Line]) -> dict[str, bytes]:
    """The next frame from each."""
    _wait_for(lines)
    for name, line in lines.items():
        if line.heard:
            continue
        if why := line.broken:
            raise MachineryError(f"Cannot use node {name}: {why}. Every node needs trainmatrix in Ray's Python.")
        raise MachineryError(f"Node {name} did not answer in {_ANSWER_SECONDS:.0f} s; see `ray status`.")
    return {name: line.heard.popleft() for name, line in lines.items()}


def _require_same_trainmatrix(fingerprints: Mapping[str, bytes]) -> None:
    own = fingerprint()
    for name, theirs in fingerprints.items():
        if theirs != own:
            raise MachineryError(
                f"Node {name} has trainmatrix {theirs.decode()}, and this is {own.decode()}. Install the same on both."
            )


def _node(name: str, listed: Mapping[str, Any], line: Line, frame: bytes, resource: str) -> Node:
    hardware, machine = pickle.loads(frame)
    devices = int(listed["Resources"][resource])
    if resource == "CPU":
        hardware, machine = Hardware(accelerator="cpu", cores=devices), machine.model_copy(update={"gpus": []})
    elif len(hardware.gpus) < devices:
        found = hardware.why_no_gpu or f"the driver lists only {len(hardware.gpus)}"
        raise MachineryError(
            f"Ray counts {devices} GPUs on node {name}, but {found}. Run `trainmatrix doctor` there, "
            "or use --accelerator cpu."
        )
    machine = machine.model_copy(update={"name": name})
    return Node(id=listed["NodeID"], name=name, line=line, machine=machine, hardware=hardware, devices=devices)
