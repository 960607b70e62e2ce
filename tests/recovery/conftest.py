import pytest

from tests.recovery.support import Script


@pytest.fixture
def script(here, monkeypatch):
    monkeypatch.setenv("AIRFLOW__FLOWOPT__WORKERS", "1")
    return Script(here.folder)
