"""Operators that installed packages add to every step, through an entry point."""

import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from airflow_flowopt.model.errors import FlowError, suggest

GROUP = "airflow_flowopt.operators"


def extension(name: str, owner: type) -> Callable[..., Any]:
    """A function that takes a step's rows, and adds the operator's parts to its flow."""
    if name.startswith("_"):
        raise AttributeError(name)
    installed = _installed(tuple(sys.path))
    if name not in installed.names:
        known = [*(own for own in dir(owner) if not own.startswith("_")), *sorted(installed.names)]
        raise AttributeError(f"A step has no '{name}'.{suggest(name, known)}")
    if len(homes := sorted({each.value for each in installed.select(name=name)})) > 1:
        raise FlowError(
            f"Several packages add the operator '{name}': {', '.join(homes)}. Import the one "
            "that you mean, and use it by .pipe()."
        )
    try:
        operator: Callable[..., Any] = installed[name].load()
    except (ImportError, AttributeError) as error:
        raise FlowError(f"The operator '{name}' ({homes[0]}) cannot be loaded: {error}") from None
    return operator


@cache
def _installed(search_path: tuple[str, ...]) -> EntryPoints:
    """Once for each search path, since this reads a file of every installed package."""
    return entry_points(group=GROUP)
