"""Plants one of a suite's faults for `trainmatrix selftest`, and notes whether it took effect and what caught it.

A suite's `faults.py` has a function for each entry of its `faults.toml`. The function patches the framework underneath
the adapter, and the patch calls `fired()` whenever it changes a result.
"""

import importlib
import os
import tempfile
from collections.abc import Callable, Generator
from functools import wraps
from pathlib import Path
from typing import Any

import pytest

from trainmatrix_kit.cell import ONLY_RAISED, Cell
from trainmatrix_kit.wire.protocol import FAULT_ASSERTED, FAULT_FIRED


def _marker() -> Path:
    # The marker is a file, so that all ranks see it whichever process the fault took effect in.
    return Path(tempfile.gettempdir(), "fault-fired")


def fired() -> None:
    _marker().touch()


def replace(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates the function that takes the place of `owner.name`. Its first argument is the original."""
    original = getattr(owner, name)

    def install(replacement: Callable[..., Any]) -> None:
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))

    return install


class FaultPlugin:
    """The pytest plugin of a cell with a fault."""

    def __init__(self, cell: Cell, fault: str) -> None:
        self._cell, self._fault = cell, fault

    def pytest_sessionstart(self) -> None:
        getattr(importlib.import_module("faults"), self._fault.replace("-", "_"))()
        print(f"planted the fault {self._fault} in process {os.getpid()}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        try:
            return (yield)
        except (pytest.fail.Exception, AssertionError) as failure:
            # An assertion inside the framework does not count: selftest asks whether the checks catch silent faults.
            ours = isinstance(failure, pytest.fail.Exception) or _raised_by_a_test(failure)
            self._cell.record(**{FAULT_ASSERTED: ours and not self._cell.notes.get(ONLY_RAISED)})
            raise
        finally:
            self._cell.record(**{FAULT_FIRED: _marker().exists()})


def _raised_by_a_test(error: BaseException) -> bool:
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    return bool(frame and Path(frame.tb_frame.f_code.co_filename).name.startswith("test_"))
