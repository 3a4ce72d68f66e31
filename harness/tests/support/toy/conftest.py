import pytest
from toy import Toy


@pytest.fixture(scope="session")
def adapter(cell):
    return Toy(cell)
