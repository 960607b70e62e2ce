"""Rewrites a DAG in place."""

from typing import Any


def optimize(dag: Any) -> Any:
    return dag
