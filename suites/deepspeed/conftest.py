from collections.abc import Iterator
from functools import partial

import adapter as deepspeed_adapter
import experts
import pytest
from pipelines import end_pipelines

from trainmatrix_kit import Adapter, Cell
from trainmatrix_kit.frameworks.deepspeed_engine import prepare_cpu
from trainmatrix_kit.trials import Trials


@pytest.fixture(scope="session")
def adapter() -> Adapter:
    return deepspeed_adapter


@pytest.fixture
def trials(trials: Trials, monkeypatch: pytest.MonkeyPatch) -> Trials:
    if trials.cell.strategy == "moe":
        monkeypatch.setattr(trials, "job", partial(trials.job, workload=experts.WORKLOAD))
    return trials


@pytest.fixture(autouse=True)
def _cpu_shims(cell: Cell) -> None:
    prepare_cpu(cell.precision, cell.shim)
    if cell.strategy == "moe" and cell.accelerator == "cpu":
        experts.gate_eagerly(cell.shim)


@pytest.fixture(autouse=True)
def _record_clipping_patch(cell: Cell, request: pytest.FixtureRequest) -> None:
    # This is recorded as a patch and not as a shim, because it is active on GPUs too.
    if request.node.name in ("test_clipping", "test_combinations"):
        cell.record(patched=deepspeed_adapter.WATCHED)


@pytest.fixture(autouse=True)
def _pipelines() -> Iterator[None]:
    yield
    end_pipelines()
