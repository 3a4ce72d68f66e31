from collections.abc import Iterator

import adapter as accelerate_adapter
import pytest
from strategies import strategy_named

from trainmatrix_kit import Adapter, Cell
from trainmatrix_kit.launcher import LAUNCHER_VARIABLES


@pytest.fixture(scope="session")
def adapter(cell: Cell) -> Iterator[Adapter]:
    if cell.accelerator == "cpu":
        strategy_named(cell.strategy).prepare_cpu(cell.precision, cell.shim)
    with pytest.MonkeyPatch.context() as patch:
        if cell.strategy == "single":
            # As under a plain `python train.py`. With a launcher's variables Accelerate runs DDP on one rank.
            for name in LAUNCHER_VARIABLES:
                patch.delenv(name, raising=False)
        yield accelerate_adapter
