import adapter as deepspeed_adapter
import pytest

from trainmatrix_kit import Adapter, Cell
from trainmatrix_kit.pytorch.deepspeed_engine import prepare_cpu


@pytest.fixture(scope="session")
def adapter() -> Adapter:
    return deepspeed_adapter


@pytest.fixture(autouse=True)
def _cpu_shims(cell: Cell) -> None:
    prepare_cpu(cell.precision, cell.shim)
