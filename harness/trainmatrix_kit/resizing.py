"""Runs a job on another number of devices than the cell has, to continue from a checkpoint after a resize.

Such a job runs on extra ranks, which are new processes on the cell's first devices. Each starts pytest on the check
that asked for the job, so that it gets the suite's fixtures, and trains the job in place of the check's body.
"""

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmatrix_kit.cell import Cell
from trainmatrix_kit.exchange import publish
from trainmatrix_kit.launcher import run_ranks

#: Set in extra ranks only. It names the folder that holds their job and takes their results.
_FOLDER_VARIABLE = "TRAINMATRIX_RESIZED_JOB"


@dataclass(frozen=True)
class ResizedJob:
    #: The check that asked for the job.
    nodeid: str
    job: Any


def extra_rank_variables(devices: int, folder: Path) -> dict[str, str]:
    return {_FOLDER_VARIABLE: str(folder), "TRAINMATRIX_SCRATCH": str(folder), "TRAINMATRIX_DEVICES": str(devices)}


def _start_as_subprocesses(devices: int, folder: Path) -> list[int]:
    """Used under a plain launcher such as torchrun, where there is no supervisor to fork the extra ranks."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "trainmatrix_kit.plugin", "-p", "no:cacheprovider"]
    codes = run_ranks(devices, command, os.environ | extra_rank_variables(devices, folder))
    return [-signal.SIGKILL if code is None else code for code in codes]


#: Starts the extra ranks and returns their exit codes. In a worker, the reporter replaces it to ask the supervisor.
start_extra_ranks: Callable[[int, Path], list[int]] = _start_as_subprocesses


def run_on_extra_ranks(cell: Cell, devices: int, resized: ResizedJob) -> list[Any]:
    """Returns the job's result from each extra rank. Every rank of the cell must call this."""
    cell.require_shared_devices()
    folder = cell.local_directory("resized")

    def start_and_collect() -> list[Any]:
        publish(folder / "job", resized)
        codes = start_extra_ranks(devices, folder)
        if errors := sorted(folder.glob("error-*[0-9]"), key=lambda file: file.stat().st_mtime_ns):
            raise RuntimeError(f"on {devices} of the devices: {pickle.loads(errors[0].read_bytes())}")
        results = [folder / f"result-{rank}" for rank in range(devices)]
        if any(codes) or not all(result.exists() for result in results):
            raise RuntimeError(f"the ranks on {devices} of the devices ended with codes {codes}; see rank 0's log")
        return [pickle.loads(result.read_bytes()) for result in results]

    return cell.once(start_and_collect)


def read_job() -> ResizedJob | None:
    """The job to train if this process is an extra rank, and otherwise None."""
    folder = os.environ.get(_FOLDER_VARIABLE)
    return pickle.loads(Path(folder, "job").read_bytes()) if folder else None


def store_result(cell: Cell, train: Callable[[], object]) -> None:
    """On an extra rank, call `train` and leave its result or its error for the cell's rank 0 to read."""
    try:
        publish(cell.scratch / f"result-{cell.rank}", train())
    except Exception as error:
        publish(cell.scratch / f"error-{cell.rank}", f"{error!r}\n{traceback.format_exc()}")
        raise
    cell.barrier()
