import pytest

from tests.machine.rival import Rival


@pytest.fixture
def rival():
    started = []

    def start(path, cores):
        started.append(Rival(path, cores))
        return started[-1]

    yield start
    for each in started:
        if each.process.returncode is None:
            each.kill()
