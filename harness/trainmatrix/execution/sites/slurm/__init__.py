"""The Slurm allocation that the command runs in, as a site.

One `srun` for each node starts the node's process, with all that the job holds there, and carries its messages
(`steps`). The cells are then packed over those devices (`manager`).
"""

import contextlib
from collections.abc import Iterator, Mapping

from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.base.text import some
from trainmatrix.config.scripts import suites_of
from trainmatrix.config.settings import Settings
from trainmatrix.execution.sites import Site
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
from trainmatrix.execution.sites.nodes.executor import site_of
from trainmatrix.execution.sites.slurm.allocation import Allocation, current_allocation
from trainmatrix.execution.sites.slurm.manager import SlurmManager
from trainmatrix.planning.hardware import Hardware


@contextlib.contextmanager
def open_slurm_site(settings: Settings, *, lenient: bool) -> Iterator[Site]:
    suites = suites_of(settings)
    allocation = current_allocation(max(settings.nodes or [2]), settings.accelerator)
    with contextlib.closing(SlurmManager(allocation)) as manager:
        yield site_of(_cluster(allocation, manager, settings.accelerator, lenient=lenient), settings, suites)


def _cluster(allocation: Allocation, manager: SlurmManager, accelerator: str, *, lenient: bool) -> Cluster:
    steps = manager.steps
    wait_for(steps, lambda _, seconds: manager.listen(seconds))
    found = introductions(steps, lambda _, seconds: manager.listen(seconds))
    lost = {name: why_silent(step) for name, step in steps.items() if name not in found}
    lost |= dict.fromkeys(allocation.failed, "Slurm took it out of the job, as it does with a node that is down")
    if not found:
        raise MachineryError(
            "\n  ".join(["No node of the Slurm allocation answered:", *map(": ".join, lost.items())][:9])
        )
    absent, hardware = tuple(lost), {name: own for name, (own, _) in found.items()}
    notes = []
    if accelerator != "cpu":
        hardware = {
            name: with_count(own, allocation.nodes[name].gpus, "Slurm granted") for name, own in hardware.items()
        }
        lost |= gpu_faults(hardware, "Slurm allocation", lenient=lenient)
        notes += notes_by_node({name: own.notes for name, own in hardware.items()})
    on_gpus = _uses_gpus(allocation, hardware, accelerator)
    nodes = []
    for name, share in allocation.nodes.items():
        if name in lost or (on_gpus and not (share.gpus and hardware[name].gpus)):
            notes += [] if name in lost else [f"Node {name} ran no cell, as the job has no GPU there."]
            continue
        own, machine = as_used(name, found[name], None if on_gpus else share.cpus)
        devices = len(own.gpus) if on_gpus else share.cpus
        nodes.append(
            Node(
                id=name,
                name=name,
                address=share.address,
                connection=steps[name],
                machine=machine,
                hardware=own,
                devices=devices,
            )
        )
    if not nodes:
        raise MachineryError(
            "\n  ".join(["No node of the Slurm allocation can be used:", *map(": ".join, lost.items())][:9])
        )
    if accelerator == "auto" and not on_gpus:
        notes.append("Slurm granted the job no GPU, so the cells ran on CPUs.")
    return Cluster(manager=manager, nodes=tuple(nodes), notes=tuple(notes), lost=lost, absent=absent)


def _uses_gpus(allocation: Allocation, hardware: Mapping[str, Hardware], accelerator: str) -> bool:
    if accelerator == "cpu":
        return False
    granted = [name for name in hardware if allocation.nodes[name].gpus]
    having = [name for name in hardware if allocation.nodes[name].has_gpus or hardware[name].gpus]
    if not granted and (having or accelerator == "cuda"):
        unused = f", although there are some on {some(having)}" if having else ""
        raise UsageError(
            f"Slurm granted job {allocation.job} no GPU{unused}. Give salloc or sbatch --gpus-per-node N, "
            "or use --accelerator cpu."
        )
    return bool(granted)
