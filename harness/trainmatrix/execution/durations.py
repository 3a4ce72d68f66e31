"""How long cells took before, for their order and for the time left. Only a hint, so its failures are ignored."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from trainmatrix.base.errors import TrainmatrixError
from trainmatrix.base.files import write_atomically
from trainmatrix.planning.plan import Plan
from trainmatrix.results.record import Outcome, Record
from trainmatrix.stacks.cache import cache_folder

_RAN_TO_THE_END = (Outcome.PASSED, Outcome.KNOWN_ISSUE)


def load_durations(plan: Plan) -> dict[str, float]:
    return {cell: seconds for suite in plan.suites for cell, seconds in _load(plan, suite).items()}


def save_durations(plan: Plan, record: Record) -> None:
    # With -k, cells run only some of their checks.
    for suite in () if record.keyword else plan.suites:
        whole = [
            cell for cell in record.cells if cell.outcome in _RAN_TO_THE_END and cell.name and cell.name.suite == suite
        ]
        with contextlib.suppress(OSError, TrainmatrixError):
            seconds = _load(plan, suite) | {cell.id: cell.seconds for cell in whole}
            write_atomically(_path(plan, suite), json.dumps(seconds).encode())


def _path(plan: Plan, suite: str) -> Path:
    key = hashlib.sha256(os.fsencode(f"{suite}/{plan.hardware.accelerator}")).hexdigest()[:16]
    return cache_folder("durations") / f"{key}.json"


def _load(plan: Plan, suite: str) -> dict[str, float]:
    try:
        return {cell: float(seconds) for cell, seconds in json.loads(_path(plan, suite).read_bytes()).items()}
    except (OSError, TrainmatrixError, ValueError, TypeError, AttributeError):
        return {}
