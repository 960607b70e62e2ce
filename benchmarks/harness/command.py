"""Runs the `flowopt` command away from the user's own Airflow."""

import subprocess
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness.server import isolated_environment

FLOWOPT = Path(sysconfig.get_path("scripts")) / "flowopt"


def flowopt(home: Path, *arguments: str, environment: Mapping[str, str] | None = None) -> str:
    """The command's standard output. Its standard error passes through, and a failure raises."""
    variables = {**isolated_environment(home), **(environment or {})}
    return subprocess.check_output([FLOWOPT, *arguments], env=variables, text=True)
