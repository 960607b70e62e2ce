"""Chromium, for the tests of one module: Playwright's event loop must not outlive them."""

import pytest

from benchmarks.harness.browser import chromium, running_browser
from tests.servers import unavailable


@pytest.fixture(scope="module")
def browser():
    if not chromium():
        unavailable("Chromium is not on the PATH.")
    with running_browser() as running:
        yield running
