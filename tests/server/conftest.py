import pytest
from serving import served


@pytest.fixture(scope="session")
def client(model):
    with served(model) as connected:
        yield connected
