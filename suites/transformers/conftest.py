import pytest
import shims
from adapter import TrainerAdapter

from trainmatrix_kit import Adapter, Cell


@pytest.fixture(scope="session", autouse=True)
def _shims(cell: Cell) -> None:
    shims.install(cell)


@pytest.fixture(scope="session")
def adapter(cell: Cell) -> Adapter:
    return TrainerAdapter(cell)
