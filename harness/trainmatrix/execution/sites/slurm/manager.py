"""Packs cells over the devices that Slurm has granted the job."""

import resource
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from trainmatrix.base.errors import MachineryError
from trainmatrix.execution.sites.nodes.cluster import Demand, Node, Reservation
from trainmatrix.execution.sites.slurm.allocation import Allocation
from trainmatrix.execution.sites.slurm.steps import Step

# Slurm kills a job that it has signalled after KillWait, which is 30 s by default.
_FINISH_SECONDS = 10.0


class SlurmManager:
    # At the time limit, Slurm signals the nodes one after another, and a cell that spans them fails on the later ones.
    name, whole, shares_files, settling_seconds = "Slurm", "allocation", True, 1.0

    def __init__(self, allocation: Allocation) -> None:
        self._allocation, self._arrived = allocation, threading.Event()
        # Each step holds three descriptors, and the usual limit is 1,024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 3 * len(allocation.nodes), hard), hard))
        self.steps: dict[str, Step] = {}
        for name in allocation.nodes:
            try:
                self.steps[name] = Step(allocation, name, self._arrived)
            except OSError as error:
                self.close()
                raise MachineryError(f"Cannot start srun for node {name}: {error.strerror}.") from error
        self._wanted: Counter[Demand] = Counter()
        # For each node, the numbers of the devices that no cell holds.
        self._free: dict[Node, list[int]] = {}
        self._has_granted = False

    def want(self, counts: Mapping[Demand, int]) -> None:
        self._wanted = Counter(counts)

    def listen(self, seconds: float) -> list[Reservation]:
        granted = list(self._grant())
        self._has_granted |= bool(granted)
        self._arrived.wait(0 if granted else seconds)
        self._arrived.clear()
        sound = [step for step in self.steps.values() if not step.broken]
        for step in sound:
            step.collect()
        if self._has_granted and any(step.broken for step in sound):
            self._require_job()
        return granted

    def close(self) -> None:
        deadline = time.monotonic() + _FINISH_SECONDS
        for step in self.steps.values():
            step.finish()
        for step in self.steps.values():
            step.close(deadline)

    def _require_job(self) -> None:
        """Cells that the end of the job cut short did not crash, and are left for --resume."""
        again = "`trainmatrix run --resume` finishes the run in a new allocation."
        if state := self._allocation.ended_as():
            raise MachineryError(f"Slurm ended job {self._allocation.job} ({state}). {again}")
        if all(step.broken for step in self.steps.values()):
            name, step = next(iter(self.steps.items()))
            raise MachineryError(f"Every node of the Slurm allocation was lost; on {name}, {step.broken}. {again}")

    def _grant(self) -> Iterator[Reservation]:
        for demand in list(self._wanted.elements()):
            free = {node: self._free.setdefault(node, [*range(node.devices)]) for node in demand.nodes}
            # The emptiest nodes are taken, so that all get work.
            able = sorted(
                (node for node in free if len(free[node]) >= demand.devices), key=lambda node: -len(free[node])
            )
            if len(chosen := able[: demand.spread]) == demand.spread:
                self._wanted[demand] -= 1
                yield self._reserve([node for node in demand.nodes if node in chosen], demand.devices)

    def _reserve(self, nodes: list[Node], devices: int) -> Reservation:
        taken = {node: self._free[node][:devices] for node in nodes}
        for node in nodes:
            del self._free[node][:devices]

        def give_up() -> None:
            for node, numbers in taken.items():
                self._free[node] = sorted(self._free[node] + numbers)

        gpus = {
            node: tuple(node.hardware.gpus[number].uuid for number in numbers if node.hardware.gpus)
            for node, numbers in taken.items()
        }
        return Reservation(devices=devices, gpus=gpus, give_up=give_up)
