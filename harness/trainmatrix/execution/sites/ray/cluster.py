"""The nodes of a Ray cluster that a run can use."""

import contextlib
import pickle
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray

from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.execution.sites.nodes.cluster import (
    Cluster,
    Node,
    as_used,
    gpu_faults,
    introductions,
    notes_by_node,
    wait_for,
    why_silent,
    with_count,
)
from trainmatrix.execution.sites.nodes.messages import fingerprint
from trainmatrix.execution.sites.ray.connection import NodeConnection, close_all, connected, listen
from trainmatrix.execution.sites.ray.manager import RayManager
from trainmatrix.planning.hardware import Hardware
from trainmatrix.results.record import Machine

# KubeRay and the cluster launcher give each node this label, and `ray start` alone does not.
_GROUP_LABEL = "ray.io/node-group"
# Ray's `NodeDeathInfo.UNEXPECTED_TERMINATION`. An autoscaler's nodes end for other reasons.
_UNEXPECTED = 2


@contextlib.contextmanager
def open_cluster(address: str, accelerator: str, *, lenient: bool) -> Iterator[Cluster]:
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
            found = introductions(working, listen)
            lost = {name: why_silent(working[name]) for name in working if name not in found}
            for name, why in () if lenient and found else lost.items():
                raise MachineryError(f"Cannot use node {name}: {why}. Every node needs trainmatrix in Ray's Python.")
            hardware = {name: own for name, (own, _) in found.items()}
            hardware |= _ask_idle({name: connection for name, connection in living.items() if name not in working})
            notes: list[str] = []
            if accelerator != "cpu":
                counted = {name: int(listed[name]["Resources"].get("GPU", 0)) for name in hardware}
                hardware = {name: with_count(own, counted[name], "Ray counts") for name, own in hardware.items()}
                lost |= gpu_faults(hardware, "Ray cluster", lenient=lenient)
                notes += _notes(hardware, {name: listed[name] for name in living})
            if accelerator == "auto" and resource == "CPU":
                notes.append("Ray counted no GPU on any node when the run began, so the cells ran on CPUs.")
            nodes = [
                _node(name, listed[name], working[name], found[name], resource) for name in found if name not in lost
            ]
            if not nodes:
                raise MachineryError("Every node of the Ray cluster was lost before the run began; see `ray status`.")
            manager = RayManager([working[node.name] for node in nodes], cuda=resource == "GPU")
            yield Cluster(manager=manager, nodes=tuple(nodes), notes=tuple(notes), lost=_dead_hosts() | lost)
        finally:
            close_all(list(connections.values()))


def _dead_hosts() -> dict[str, str]:
    """The hosts that Ray lost, and that have not joined again."""
    nodes = ray.nodes()
    alive = {node["NodeManagerHostname"] for node in nodes if node["Alive"]}
    return {
        node["NodeManagerHostname"]: f"Ray lists it as dead ({node.get('DeathReasonMessage') or 'for no given reason'})"
        for node in nodes
        if node["NodeManagerHostname"] not in alive and node.get("DeathReason") == _UNEXPECTED
    }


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
    wait_for(able, listen)
    found = {name: pickle.loads(connection.inbox.popleft())[0] for name, connection in able.items() if connection.inbox}
    close_all(list(connections.values()))
    return found


def _notes(found: Mapping[str, Hardware], listed: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """What the reports must say about the nodes' GPUs."""
    notes = {
        name: ["It did not answer, or lacks this trainmatrix, so it was not checked for GPU faults."] for name in listed
    }
    for name, hardware in found.items():
        counted, notes[name] = int(listed[name]["Resources"].get("GPU", 0)), list(hardware.notes)
        if (present := len(hardware.gpus)) > counted:
            notes[name].append(f"Ray counts {counted} of its {present} GPUs, and the rest were not tested.")
    return notes_by_node(notes)


def _name(node: Mapping[str, Any], hosts: Counter[str]) -> str:
    host = node["NodeManagerHostname"]
    return host if hosts[host] == 1 else f"{host}-{node['NodeID'][:8]}"


def _without_dead(connections: Mapping[str, NodeConnection], ids: Mapping[str, str]) -> dict[str, NodeConnection]:
    """Ray lists a node as alive for some seconds after its death, which shows only when it fails to answer."""
    wait_for(connections, listen)
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    return {name: connection for name, connection in connections.items() if ids[name] in alive}


def _node(
    name: str, listed: Mapping[str, Any], connection: NodeConnection, found: tuple[Hardware, Machine], resource: str
) -> Node:
    devices = int(listed["Resources"][resource])
    hardware, machine = as_used(name, found, devices if resource == "CPU" else None)
    return Node(
        id=listed["NodeID"],
        name=name,
        address=listed["NodeManagerAddress"],
        connection=connection,
        machine=machine,
        hardware=hardware,
        devices=devices,
    )
