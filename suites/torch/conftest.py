import adapter as torch_adapter
import pytest

from trainmatrix_kit import Adapter


@pytest.fixture(scope="session")
def adapter() -> Adapter:
    return torch_adapter
