"""The SQL on both sides of a call of a row function, wherever that is made."""

from collections.abc import Sequence

from airflow_flowopt.engines.duckdb.parquet import struct_of
from airflow_flowopt.model.graph import Node
from airflow_flowopt.model.operations import Derive
from airflow_flowopt.model.schema import has_loose_equality


def call_keys(arguments: Sequence[str], types: Sequence[str]) -> list[str]:
    """Expressions that are equal only where the function could not tell the arguments apart."""
    return [
        f"CAST({argument} AS VARCHAR)" if has_loose_equality(kind) else argument
        for argument, kind in zip(arguments, types, strict=True)
    ]


def written_values(node: Node, results: Sequence[str]) -> Sequence[str]:
    """What the node writes, from an expression for each of its function's outputs."""
    assert node.function and isinstance(node.operation, Derive)
    if not node.function.returns_record or node.operation.assignments[0].column is None:
        return results
    names = (column.name for column in node.function.outputs)
    packed = struct_of(dict(zip(names, results, strict=True)))
    # A function that returned None, or failed, gave no field a value.
    return [f"CASE WHEN {' OR '.join(f'{c} IS NOT NULL' for c in results)} THEN {packed} END"]
