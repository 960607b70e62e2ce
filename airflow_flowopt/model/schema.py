"""Columns and their types."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    """As DuckDB spells it, such as `BIGINT` or `STRUCT(a VARCHAR)[]`."""


Schema = tuple[Column, ...]
