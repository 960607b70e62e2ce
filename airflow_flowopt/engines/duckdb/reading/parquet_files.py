"""Parquet files, matched by column name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_flowopt.engines.duckdb.parquet import describe
from airflow_flowopt.engines.duckdb.quoting import exact_paths, identifier
from airflow_flowopt.engines.duckdb.reading.column_types import changed_by_cast
from airflow_flowopt.engines.duckdb.reading.sources import Source, names_of
from airflow_flowopt.engines.duckdb.reading.table import FILE, NO_VALUES, Field, Table, reader
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.files import ReadOptions
from airflow_flowopt.model.schema import Schema

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def parquet_table(
    connection: DuckDBPyConnection, sources: Sequence[Source], options: ReadOptions
) -> Table:
    groups = _by_schema(connection, sources)
    source = reader("read_parquet", sources, f"union_by_name = {len(groups) > 1}")
    schema = _columns(connection, source)
    if len(groups) > 1:
        for group in groups:
            _check_widening(connection, group, schema, options)
    fields = (Field(c.name, f"raw.{identifier(c.name)}", c.type) for c in schema)
    return Table(source, tuple(fields))


def _columns(connection: DuckDBPyConnection, source: str) -> Schema:
    return describe(connection, f"SELECT * EXCLUDE ({FILE}) FROM {source}")


def _by_schema(connection: DuckDBPyConnection, sources: Sequence[Source]) -> list[list[Source]]:
    if len(sources) == 1:
        return [list(sources)]
    paths = exact_paths(source.path for source in sources)
    facts = "(name, type, converted_type, logical_type, scale, precision, num_children)"
    query = f"SELECT file_name, list({facts})::VARCHAR FROM parquet_schema({paths}) GROUP BY 1"
    schemas = dict(connection.execute(query).fetchall())
    groups: dict[str, list[Source]] = {}
    for source in sources:
        groups.setdefault(schemas[source.path], []).append(source)
    return list(groups.values())


def _check_widening(
    connection: DuckDBPyConnection, group: Sequence[Source], united: Schema, options: ReadOptions
) -> None:
    """DuckDB gives a column one type for all files, even if that rounds it or makes it text."""
    source = reader("read_parquet", group)
    types = {column.name.lower(): column.type for column in united}
    declared = {name.lower() for name, _ in options.types}
    for column in _columns(connection, source):
        wider = types[column.name.lower()]
        if column.type in (wider, NO_VALUES):
            continue
        value = identifier(column.name)
        changed = changed_by_cast(value, column.type, wider)
        remedy = "Read these files in a step of their own."
        if wider == "VARCHAR" and column.name.lower() not in declared:
            changed, remedy = f"{value} IS NOT NULL", "Choose its type with types=."
        if connection.execute(f"SELECT 1 FROM {source} WHERE {changed} LIMIT 1").fetchall():
            raise FlowError(
                f"Column '{column.name}' is {column.type} in {names_of(group)}, and other files "
                f"make it {wider}, which would change its values. {remedy}"
            )
