from typing import Any

import adapter as torch_adapter
import pytest

from trainmatrix_kit import Adapter, Job
from trainmatrix_kit.trials import Trials
from trainmatrix_kit.workloads import Workload


@pytest.fixture(scope="session")
def adapter() -> Adapter:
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
