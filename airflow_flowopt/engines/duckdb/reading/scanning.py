"""From files to a typed query, whatever their format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb

from airflow_flowopt.engines.duckdb.quoting import identifier
from airflow_flowopt.engines.duckdb.reading.column_types import settle
from airflow_flowopt.engines.duckdb.reading.csv_files import csv_table
from airflow_flowopt.engines.duckdb.reading.json_files import json_table
from airflow_flowopt.engines.duckdb.reading.parquet_files import parquet_table
from airflow_flowopt.engines.duckdb.reading.partitions import with_partitions
from airflow_flowopt.engines.duckdb.reading.plain_columns import Prover
from airflow_flowopt.engines.duckdb.reading.rejects import REJECTS, Sieve
from airflow_flowopt.engines.duckdb.reading.sources import Source, names_of, prepare
from airflow_flowopt.engines.duckdb.reading.table import Table
from airflow_flowopt.engines.duckdb.reading.workbooks import as_csv
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.files import ReadOptions
from airflow_flowopt.model.schema import Schema

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


@dataclass(frozen=True)
class Scan:
    sql: str
    """Gives the rows in file order, for as long as the files and the scratch folder last."""
    schema: Schema
    rows: int
    cheap: bool
    """Whether to scan again costs next to nothing."""
    has_decimal_commas: bool = False
    is_blank: bool = False
    """The files name no column, so it has only those that were declared."""
    absent: tuple[str, ...] = ()
    """Declared columns that no row has a key for."""


class NoColumns(FlowError):
    """Files that have no header to name their columns, and no rows."""


def scan(
    connection: DuckDBPyConnection, files: Sequence[str], options: ReadOptions, scratch: Path
) -> Scan:
    """Check local files from end to end, and give the query that reads them."""
    return scan_sources(connection, *prepare(files, options, scratch), options, scratch)


def scan_sources(
    connection: DuckDBPyConnection,
    kind: str,
    sources: Sequence[Source],
    options: ReadOptions,
    scratch: Path,
) -> Scan:
    if kind == "xlsx":
        kind, (sources, options) = "csv", as_csv(sources, options, scratch)

    def typed(table: Table) -> Scan:
        return _typed(connection, table, sources, options, kind)

    try:
        if options.on_error == "reject":
            sieve = Sieve(connection, options, scratch)
            sources = sieve.sifted(kind, sources)
            if options.rejected:
                return Scan(sieve.sql, REJECTS, sieve.count, cheap=False)
        if kind == "parquet":
            return typed(parquet_table(connection, sources, options))
        if kind == "json":
            return typed(json_table(connection, sources, options))
        prover = Prover(connection, options)
        try:
            found = typed(csv_table(sources, options, scratch, tidy=False, prover=prover))
            connection.sql(found.sql)  # After a proof, DuckDB has yet to look at the files.
            return found
        except (duckdb.InvalidInputException, duckdb.NotImplementedException):
            # DuckDB takes only regular files. Tidying makes them so, or names the line at fault.
            return typed(csv_table(sources, options, scratch, tidy=True))
    except RecursionError:
        raise FlowError(f"The values in {names_of(sources)} are nested too deeply.") from None
    except duckdb.Error as error:
        cause = str(error).splitlines()[0].split(" Error: ", 1)[-1]
        raise FlowError(f"Cannot read {names_of(sources)}: {cause}") from error


def _typed(
    connection: DuckDBPyConnection,
    table: Table,
    sources: Sequence[Source],
    options: ReadOptions,
    kind: str,
) -> Scan:
    is_blank = not table.fields
    if is_blank and not options.types:
        # A file that lacks even its header is as likely cut short as empty.
        raise (NoColumns if kind == "json" or options.header is False else FlowError)(
            f"There is nothing in {names_of(sources)}, not even column names. "
            "To read that as a table of no rows, declare its columns with types=."
        )
    if options.partitions:
        table = with_partitions(table, sources)
    columns, rows, commas = settle(connection, table, sources, options)
    select = ", ".join(f"{value} AS {identifier(column.name)}" for column, value in columns)
    schema = tuple(column for column, _ in columns)
    sql = f"SELECT {select} FROM {table.source} AS raw"
    present = {field.name.lower() for field in table.fields}
    absent = tuple(name for name, _ in options.types if name.lower() not in present)
    found = Scan(sql, schema, rows, cheap=kind == "parquet")
    return replace(found, has_decimal_commas=commas, is_blank=is_blank, absent=absent)
