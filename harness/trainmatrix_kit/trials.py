"""Runs jobs through a suite's adapter, and gathers the accounts of all ranks."""

import gc
import os
from dataclasses import fields
from functools import cache
from typing import Any, TypeVar

import pytest

from trainmatrix_kit.adapter import Adapter, Layout, Reading, Trained
from trainmatrix_kit.cell import Cell
from trainmatrix_kit.exchange import EveryRankError
from trainmatrix_kit.job import Job, scale_for
from trainmatrix_kit.loaders import Loaded
from trainmatrix_kit.resizing import ResizedJob, run_on_extra_ranks
from trainmatrix_kit.wire.protocol import JOBS, JOBS_VARIABLE

T = TypeVar("T")


class Trials:
    """Every rank calls the same methods in the same order, and gets the same answers."""

    def __init__(self, cell: Cell, adapter: Adapter, nodeid: str, trained: dict[Job, list[Trained]]) -> None:
        """`nodeid` is the running test, and `trained` what this adapter has trained in earlier ones."""
        self.cell = cell
        self.adapter = adapter
        self._nodeid = nodeid
        self._trained = trained
        _keep_garbage_from_forks()

    def job(self, **changes: Any) -> Job:
        """The cell's standard job. Give `samples` and `batch_size` as for eight devices, or give `scale=1` too."""
        cell = self.cell
        standard = Job(
            strategy=cell.strategy,
            precision=cell.precision,
            devices=cell.devices,
            accelerator=cell.accelerator,
            seed=cell.seed,
            scale=changes.get("scale", scale_for(cell.devices)),
        )
        return standard.scaled(**{"samples": standard.samples, "batch_size": standard.batch_size} | changes)

    def layout(self, job: Job) -> Layout:
        return self.adapter.layout(job) if hasattr(self.adapter, "layout") else Layout()

    def train(self, job: Job) -> list[Trained]:
        """Each rank's account. The result is cached, so checks that share a job train it only once."""
        self._list(job)
        if job not in self._trained:
            if job.devices != self.cell.devices and self.cell.processes > 1:
                results = run_on_extra_ranks(self.cell, job.devices, ResizedJob(self._nodeid, job))
            else:
                results = self.cell.gather(self.adapter.train(job))
            self._trained[job] = _by_rank(results, Trained, job)
        return self._trained[job]

    def attempt(self, job: Job, *, new_processes: bool = False) -> list[Trained]:
        """Like `train`, but never cached. It raises `EveryRankError` where the ranks can go on to another job."""
        self._list(job)
        if self.cell.processes == self.cell.devices and (new_processes or job.devices != self.cell.devices):
            try:
                results = run_on_extra_ranks(self.cell, job.devices, ResizedJob(self._nodeid, job))
            except (RuntimeError, pytest.fail.Exception) as error:
                raise EveryRankError(str(error).removeprefix("RuntimeError: ")) from error
        else:
            results = self.cell.gather_call(lambda: self.adapter.train(job))
        return _by_rank(results, Trained, job)

    def load(self, job: Job) -> list[Loaded]:
        """The batches that each rank's loader gave. It raises as `attempt` does."""
        self._list(job)
        adapter: Any = self.adapter
        return _by_rank(self.cell.gather_call(lambda: adapter.load(job)), Loaded, job)

    def read(self, job: Job) -> list[Reading] | None:
        """Each rank's reading, or None if the adapter has no `read`."""
        if not hasattr(self.adapter, "read"):
            return None
        return _by_rank(self.cell.gather(self.adapter.read(job)), Reading, job)

    def _list(self, job: Job) -> None:
        if os.environ.get(JOBS_VARIABLE):
            listed = self.cell.notes.setdefault("evidence", {}).setdefault(JOBS, [])
            values = {field.name: repr(getattr(job, field.name)) for field in fields(job)}
            settings = {name: value.replace(str(self.cell.scratch), "SCRATCH") for name, value in values.items()}
            listed += [] if settings in listed else [settings]


@cache
def _keep_garbage_from_forks() -> None:
    """A forked loader worker must not collect what earlier jobs left, as a process group's destructor crashes there."""
    os.register_at_fork(after_in_child=gc.freeze)


def _by_rank(results: list[Any], kind: type[T], job: Job) -> list[T]:
    flat = [item for result in results for item in (result if isinstance(result, list) else [result])]
    if unexpected := [item for item in flat if not isinstance(item, kind)]:
        raise TypeError(f"the adapter returned {type(unexpected[0]).__name__}, where {kind.__name__} was expected")
    if len(flat) != job.devices:
        raise AssertionError(f"{len(flat)} ranks gave a result, and the job has {job.devices} devices")
    return flat
