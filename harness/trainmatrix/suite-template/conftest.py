import adapter as training
import pytest

from trainmatrix_kit import Adapter


@pytest.fixture(scope="session")
def adapter() -> Adapter:
    return training
