import pytest
import shims
from adapter import TrainerAdapter

from trainmatrix_kit import Adapter, Cell
from trainmatrix_kit.pytorch import await_rendezvous


@pytest.fixture(scope="session", autouse=True)
def _ready(cell: Cell) -> None:
    shims.install(cell)
    await_rendezvous()


@pytest.fixture(scope="session")
def adapter(cell: Cell) -> Adapter:
    return TrainerAdapter(cell)
