import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, nullcontext
from pathlib import Path

import fork_server
import pytest
from adapter import RayAdapter
from driver import Driver

from trainmatrix_kit import Adapter, Cell


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # Resharding needs a fit of another size, so it comes after all the checks that can share the first.
    items.sort(key=lambda item: (item.path, item.name == "test_reshard"))


@pytest.fixture(scope="session")
def driver(cell: Cell) -> Iterator[Driver]:
    # On GPUs workers start afresh, as Ray must choose which ones they see before anything asks for one.
    forking = cell.accelerator == "cpu" and sys.platform == "linux"
    if forking:
        cell.shim("Ray's workers and agents are forks of a process that has imported the frameworks")
    with (
        tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as folder,
        fork_server.serving(Path(folder)) if forking else nullcontext() as launcher,
        closing(Driver(cell, Path(folder), launcher)) as driver,
    ):
        yield driver


@pytest.fixture(scope="session")
def adapter(cell: Cell, driver: Driver) -> Adapter:
    return RayAdapter(cell, driver)
