"""The real servers that tests start on loopback, one of each for a whole test run."""

import os

import pytest


def unavailable(reason):
    """Skips on a developer's machine. In CI, where all must be installed, it fails."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
