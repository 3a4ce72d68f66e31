"""One launch by Fabric's `ddp_spawn` that serves many jobs, since a launch takes longer than a job."""

import gc
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import TypeVar

from lightning import Fabric

from trainmatrix_kit.job import Job
from trainmatrix_kit.ports import reserve_ports

T = TypeVar("T")


def _serve(fabric: Fabric, pipes: list[Connection]) -> None:
    # Scanning the imports for garbage would take longer than the training, and as long again at exit.
    gc.freeze()
    pipe = pipes[fabric.global_rank]
    while request := pipe.recv():
        function, job = request
        pipe.send(function(fabric, job))


class SpawnedRanks(ExitStack):
    def __init__(self, fabric: Fabric, devices: int, python: str) -> None:
        super().__init__()
        # The tracker needs no framework, and the worker knows it by the command line of a real interpreter.
        resource_tracker.ensure_running()
        multiprocessing.set_executable(python)
        # Each launch gets its own port, because the launch for another device count may still be listening.
        os.environ["MASTER_PORT"] = str(self.enter_context(reserve_ports()))
        self._pipes, theirs = zip(*(multiprocessing.Pipe() for _ in range(devices)), strict=True)
        # `launch` returns only when the ranks have ended.
        self._launch = self.enter_context(ThreadPoolExecutor(1)).submit(fabric.launch, _serve, list(theirs))
        self.callback(self._stop_ranks)

    @property
    def ended(self) -> bool:
        return self._launch.done()

    def call(self, function: Callable[[Fabric, Job], T], job: Job) -> list[T]:
        """Each rank's result. If one raises or dies, the launcher ends the others and its error is raised here."""
        for pipe in self._pipes:
            pipe.send((function, job))
        results = []
        for pipe in self._pipes:
            while not pipe.poll(0.2):
                if self.ended:
                    self._launch.result()
                    raise RuntimeError("the spawned ranks ended without a result")
            results.append(pipe.recv())
        return results

    def _stop_ranks(self) -> None:
        if not self.ended:
            for pipe in self._pipes:
                pipe.send(None)
            self._launch.result()
