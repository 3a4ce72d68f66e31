from collections.abc import Iterator

import pytest
import shims
from adapter import FabricAdapter, TrainerAdapter

from trainmatrix_kit.cell import Cell


@pytest.fixture(scope="session")
def adapter(cell: Cell) -> Iterator[FabricAdapter | TrainerAdapter]:
    shims.announce(cell)
    if cell.strategy.startswith("trainer"):
        yield TrainerAdapter()
    else:
        with FabricAdapter(cell) as fabric:
            yield fabric
