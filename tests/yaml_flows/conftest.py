import sys

import pytest

from airflow_flowopt import load_flow


@pytest.fixture(autouse=True)
def own_modules(tmp_path, monkeypatch):
    """Forgets the modules that a test's files brought."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def load(here):
    return lambda text: load_flow(here.file(text, "flow.yaml"))
