"""Columns and their types."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    """As DuckDB spells it, such as `BIGINT` or `STRUCT(a VARCHAR)[]`."""


Schema = tuple[Column, ...]


def has_loose_equality(type_name: str) -> bool:
    """Whether values of a type can be equal in SQL and still differ, as 0.0 and -0.0 do."""
    return any(
        part in type_name for part in ("DOUBLE", "FLOAT", "INTERVAL", "TIME WITH", "VARIANT")
    )
