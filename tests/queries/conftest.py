import pytest

from tests.queries.oracle import Oracle


@pytest.fixture
def oracle(here):
    return Oracle(here)
