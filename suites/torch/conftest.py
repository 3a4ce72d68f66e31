from typing import Any

import adapter as torch_adapter
import pytest
from releases import MUST_SUM_ON_GLOO
from sharding import Fsdp2

from trainmatrix_kit import Adapter, Cell, Job
from trainmatrix_kit.trials import Trials
from trainmatrix_kit.workloads import Workload


@pytest.fixture(scope="session")
def adapter(cell: Cell) -> Adapter:
    if MUST_SUM_ON_GLOO and cell.accelerator == "cpu" and issubclass(torch_adapter.STRATEGIES[cell.strategy], Fsdp2):
        cell.shim("FSDP2 is told to sum and then divide, because before torch 2.9 gloo sums when asked to average")
    return torch_adapter


@pytest.fixture
def trials(trials: Trials, monkeypatch: pytest.MonkeyPatch) -> Trials:
    """The strategy `expert` trains a mixture of experts."""
    standard = trials.job

    def with_experts(**changes: Any) -> Job:
        return standard(**{"workload": Workload(experts=8)} | changes)

    if trials.cell.strategy == "expert":
        monkeypatch.setattr(trials, "job", with_experts)
    return trials
