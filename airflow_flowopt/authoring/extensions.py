"""Operators that installed packages add to every step, through an entry point."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from airflow_flowopt.model.errors import suggest

GROUP = "airflow_flowopt.operators"


def extension(name: str, owner: type) -> Callable[..., Any]:
    """A function that takes a step's rows, and adds the operator's parts to its flow."""
    if name.startswith("_"):
        raise AttributeError(name)
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        known = [*(own for own in dir(owner) if not own.startswith("_")), *sorted(installed.names)]
        raise AttributeError(f"A step has no '{name}'.{suggest(name, known)}")
    operator: Callable[..., Any] = installed[name].load()
    return operator
