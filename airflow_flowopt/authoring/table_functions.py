"""`.apply`: a function of a table, with what its author declares of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.operations import Apply, Operation

if TYPE_CHECKING:
    from airflow_flowopt.authoring.flow import Flow


def apply_operation(
    flow: Flow, function: Callable[..., Any], declaration: Mapping[str, Any]
) -> Operation:
    for name in declaration:
        raise FlowError(f"apply() has no option '{name}'.")
    return Apply(flow.function(function, "table"))
